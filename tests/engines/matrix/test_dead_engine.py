"""The middleware on an API server that has outlived its engine."""

import contextlib
import signal

import pytest

from kvrelay_core.replay import ALREADY_DEAD, MIDDLEWARE
from tests.engines.answers import greedy, token_ids
from tests.engines.fleet import Engine, metrics
from tests.engines.models import tiny_args, tiny_model
from tests.engines.processes import eventually, family, send
from tests.engines.traps import background

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.every_release]


def test_only_requests_that_come_after_the_death_are_marked(tmp_path):
    args = [*tiny_args(), "--middleware", MIDDLEWARE]
    env = {"VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "1"}  # It otherwise ends within seconds.
    prompt = token_ids(100, "dead")

    def post(body):
        return engine.http.post("/v1/completions", json=body)

    def is_running():
        assert metrics(engine.http)["vllm:num_requests_running"] == 1

    with contextlib.closing(Engine(tmp_path / "engine.log", tiny_model(), args, env)) as engine:
        engine.wait_ready()
        early = background(post, greedy(prompt, 3000))
        eventually(is_running)
        send(family(engine.popen.pid)[1:], signal.SIGKILL)
        assert early.result().status_code == 500 and ALREADY_DEAD not in early.result().headers

        for stream in (False, True):
            late = post(greedy(prompt, stream=stream))
            assert "error" in late.text and ALREADY_DEAD in late.headers
