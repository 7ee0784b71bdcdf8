import contextlib

import pytest

from tests.connector.workers import Worker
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
