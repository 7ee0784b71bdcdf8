import contextlib
import os
from unittest import mock

import pytest

from tests.connector.clock import Clock
from tests.connector.workers import Worker
from tests.engines.models import ENGINE_ENV
from tests.kv_proxy import KvProxy


@pytest.fixture
def worker():
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Worker(**options)))


@pytest.fixture
def p(worker):
    return worker()


@pytest.fixture
def d(worker):
    return worker()


@pytest.fixture
def proxy(p):
    with contextlib.closing(KvProxy(p.address)) as proxy:
        yield proxy


@pytest.fixture
def engine_env():
    # This also undoes vLLM's own edits to the environment, which later tests' engines would get.
    with mock.patch.dict(os.environ, ENGINE_ENV):
        yield


@pytest.fixture
def start(engine_env):
    """Starts engines that are stepped by hand."""
    from tests.connector.stepped import Engine, toy

    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(Engine(*toy(*args, **options)))
        )


@pytest.fixture(params=[False, True], ids=["synchronous", "asynchronous"])
def engine(start, request):
    """The same, once for each way of scheduling."""
    return lambda *args, **options: start(*args, asynchronous=request.param, **options)


@pytest.fixture
def clock(engine_env, monkeypatch):
    """Stops time for the schedulers of stepped engines, until the test adds to `clock.now`."""
    clock = Clock()
    monkeypatch.setattr("kvrelay_connector.adapter.scheduler.time", clock)
    return clock
