"""The middleware on an API server that has outlived its engine."""

import contextlib
import signal

import pytest

from kvrelay_core.replay import ALREADY_DEAD, MIDDLEWARE
from tests.engines.answers import greedy, token_ids
from tests.engines.fleet import Engine
from tests.engines.models import tiny_args, tiny_model
from tests.engines.processes import eventually, family, send

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.every_release]


def test_only_requests_that_come_after_the_death_are_marked(tmp_path):
    args = [*tiny_args(), "--middleware", MIDDLEWARE]
    env = {"VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "1"}  # It otherwise ends within seconds.
    prompt = token_ids(100, "dead")

    def has_died():
        assert engine.http.get("/health").status_code == 503

    with contextlib.closing(Engine(tmp_path / "engine.log", tiny_model(), args, env)) as engine:
        engine.wait_ready()
        long = greedy(prompt, 3000, stream=True)
        with engine.http.stream("POST", "/v1/completions", json=long) as running:
            send(family(engine.popen.pid)[1:], signal.SIGKILL)
            assert b'data: {"error"' in running.read()
        assert ALREADY_DEAD not in running.headers

        eventually(has_died)
        for stream in (False, True):
            late = engine.http.post("/v1/completions", json=greedy(prompt, stream=stream))
            assert "error" in late.text and ALREADY_DEAD in late.headers
