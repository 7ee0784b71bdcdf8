"""How many blocks a prompt is counted for."""

import pytest

from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


@pytest.mark.parametrize(
    ("groups", "admitted"),
    [
        ([], 5),
        ([{"block_size": 64}], 2),
        ([{"block_size": 128}, {"block_size": 128}], 2),
        ([{"block_size": 128}, {"block_size": 128, "max_blocks": 2}], 4),
    ],
)
def test_every_cache_group_counts_against_the_pool(groups, admitted):
    s = Scenario("g", "p0")
    s.join("d0", blocks=40, groups=groups)
    s.say("g", *(m.ask(f"r{n}") for n in range(6)))
    assert s.load() == {"p0": admitted, "d0": admitted}
