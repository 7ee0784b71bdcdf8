"""A real sidecar under a cap on its memory, which ten times its limits must not break."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from benchmarks.gateway import instant_fleet
from kvrelay_sidecar.config import DEFAULT_MAX_BODY_BYTES
from tests.engines.fleet import metrics
from tests.engines.processes import eventually
from tests.large_bodies import LARGE_BODIES

pytestmark = pytest.mark.slow

ROOM = 8 * DEFAULT_MAX_BODY_BYTES
SMALL = {"prompt": "Hello", "max_tokens": 1}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """The sidecar may take four times the room that it has for bodies."""
    with ExitStack() as stack:
        fleet, _ = instant_fleet(stack, tmp_path_factory.mktemp("memory"))
        sidecar = fleet["prefill-0"]
        cap = psutil.Process(sidecar.popen.pid).memory_info().data + 4 * ROOM
        resource.prlimit(sidecar.popen.pid, resource.RLIMIT_DATA, (cap, cap))
        yield sidecar


@pytest.fixture
def gateway(capped):
    def released():
        assert metrics(capped.http)["kvrelay_sidecar_held_bytes"] == 0

    yield capped
    eventually(released)
    assert capped.http.post("/v1/completions", json=SMALL).status_code == 200
    assert "MemoryError" not in capped.log.read_text()


def status_of(gateway, path, content):
    try:
        return gateway.http.post(path, content=content).status_code
    except (httpx.ReadError, httpx.WriteError):
        return "hung up"  # A client that goes on sending after its refusal may miss it.


def test_bodies_of_ten_times_the_largest_size_are_refused_on_the_way(gateway):
    def endless():
        for _ in range(10 * DEFAULT_MAX_BODY_BYTES >> 20):
            yield b" " * (1 << 20)

    assert status_of(gateway, "/v1/completions", endless()) in (413, "hung up")
    assert metrics(gateway.http)["kvrelay_sidecar_requests_total:413"] == 1


@pytest.mark.matrix
def test_ten_times_as_many_bytes_as_there_is_room_for(gateway):
    bodies = [(path, make()) for path, make in LARGE_BODIES.values()]
    flood = []
    while sum(len(body) for _, body in flood) < 10 * ROOM:
        flood += bodies
    with ThreadPoolExecutor(len(flood)) as threads:
        sent = [threads.submit(status_of, gateway, *each) for each in flood]
        while not all(future.done() for future in sent):
            assert gateway.http.post("/v1/completions", json=SMALL).status_code == 200
            assert metrics(gateway.http)["kvrelay_sidecar_held_bytes"] <= ROOM
    assert {future.result() for future in sent} <= {200, 400, 429, "hung up"}
    counts = metrics(gateway.http)
    assert (
        counts["kvrelay_sidecar_requests_total:429"]
        and not counts["kvrelay_sidecar_requests_total:500"]
    )
