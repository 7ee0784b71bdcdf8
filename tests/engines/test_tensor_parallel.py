"""Two ranks on each side. Seven processes on two cores take long, so `make soak` runs it."""

import contextlib

import pytest

from tests.engines.answers import greedy, token_ids
from tests.engines.checks import check_batch
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import tiny_args, tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.soak]


def test_each_rank_pulls_its_own_heads(tmp_path):
    with (
        contextlib.closing(Engine(tmp_path / "plain.log", tiny_model(), tiny_args())) as plain,
        contextlib.closing(Fleet(tmp_path, {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"})) as fleet,
    ):
        for name in ("prefill-0", "decode-0"):
            fleet.serve(name, tiny_model(), [*tiny_args(), "-tp", 2], proxied=False)
        fleet.wait_ready()
        plain.wait_ready()
        assert [len(record.engine.ranks) for record in fleet.records()] == [2, 2]
        check_batch(fleet, plain, [greedy(token_ids(length, "tp")) for length in (256, 257, 700)])
        fleet.assert_clean()
