"""How `kvrelay up` divides a host's cores."""

import pytest

from kvrelay_cli.up import cores
from kvrelay_cli.up.gpus import GpuDemand


def assign(host, *ranks):
    demands = [GpuDemand(f"e{n}", "decode", count) for n, count in enumerate(ranks)]
    return [(own.cores, own.threads) for own in cores.assign(host, demands).values()]


def test_each_rank_gets_an_equal_share_and_keeps_a_cores_threads_together():
    assert assign([(0,), (1,)], 1, 1) == [((0,), 1), ((1,), 1)]
    host = [(n, n + 10) for n in range(10)]
    first, second = assign(host, 1, 2)
    assert first == ((0, 1, 2, 10, 11, 12), 2) and len(second[0]) == 12


def test_with_too_few_cores_their_threads_are_divided_or_else_all_are_shared():
    assert assign([(0, 1)], 1, 1) == [((0,), 1), ((1,), 1)]
    assert assign([(0,), (1,)], 1, 1, 1) == []


@pytest.mark.parametrize("binding", ["0-3", "auto"])
def test_the_users_own_binding_and_thread_count_win(monkeypatch, binding):
    monkeypatch.delenv(cores.BINDING, raising=False)
    assert cores.find_cores()
    monkeypatch.setenv(cores.BINDING, binding)
    monkeypatch.setenv(cores.THREADS, "7")
    assert (cores.find_cores(), cores.CoreAssignment((0,), 1).env) == ([], {})


def test_a_containers_quota_bounds_the_threads():
    demands = [GpuDemand(name, "decode") for name in "ab"]
    assigned = cores.assign([(n,) for n in range(64)], demands, quota=5)
    assert [own.threads for own in assigned.values()] == [2, 2]
