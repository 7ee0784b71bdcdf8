"""Measuring a link from a chunk's timeline."""

import pytest

from kvrelay_controlplane.fleet.speeds import wire_ms


@pytest.mark.parametrize(
    ("first_byte", "pulled", "busy"),
    [
        (10, [11, 21, 31], 3),
        (10, [40, 70, 100], 90),
        (500, [501, 502, 503], 3),
        (9, [9, 19, 29], 0),
    ],
    ids=["waits for compute", "falls behind", "starts late", "skewed clocks"],
)
def test_time_on_the_wire(first_byte, pulled, busy):
    assert wire_ms(first_byte, [10, 20, 30], pulled) == busy
