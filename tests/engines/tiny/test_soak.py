"""Random requests, disconnects, cuts and kills. `make soak` runs the long version."""

import itertools
import random
import statistics
import time
from collections import Counter

import pytest

from kvrelay.v1 import types_pb2 as types
from tests.engines.answers import ask, ask_all, assert_equal, greedy, token_ids
from tests.engines.checks import warm
from tests.engines.models import TINY_CHUNK
from tests.engines.processes import family, is_alive
from tests.engines.striped import striping
from tests.engines.traps import Traffic, client_that_leaves
from tests.kv_proxy import Cut

pytestmark = pytest.mark.engine

MIB = 1 << 20


class Soak:
    def __init__(self, fleet, plain):
        self.fleet = fleet
        self.random = random.Random(1)
        lengths = [self.random.randrange(100, 900) for _ in range(24)]
        self.bodies = [greedy(token_ids(n, "soak"), self.random.randrange(2, 24)) for n in lengths]
        self.bodies[::2] = [body | {"stream": True} for body in self.bodies[::2]]
        self.expected = ask_all([plain.http], self.bodies)
        self.gateways = list(fleet.instances.values())
        self.totals = Counter()

    def one(self, n):
        rng = random.Random(n)
        index, gateway = rng.randrange(len(self.bodies)), rng.choice(self.gateways)
        # Most requests are new to every cache, and the rest meet whatever earlier ones left.
        body = self.bodies[index] | ({"cache_salt": f"soak {n}"} if rng.random() < 0.8 else {})
        if rng.random() < 0.1:
            with client_that_leaves(gateway, body):
                time.sleep(rng.random() / 2)
            return "left"
        answer = ask(gateway.http, body)
        assert_equal(answer, self.expected[index])
        return answer.headers.get("x-kvrelay-transfer-id", "local")

    def cut_sometimes(self, *_):
        if self.random.random() < 0.005:
            raise Cut

    def account(self, results):
        """Read the transfers' records while this control plane still has them."""
        for result in results:
            if result in ("left", "local"):
                self.totals[result] += 1
                continue
            transfer = self.fleet.final(result)
            self.totals[types.TransferState.Name(transfer.state)] += 1
            self.totals["tokens pulled"] += transfer.tokens_pulled
            self.totals["tokens recomputed"] += transfer.tokens_recomputed

    def memory(self):
        """Each process's owner and resident MiB, by process id."""
        families = {"control": family(self.fleet.control.popen.pid)}
        families |= {name: family(i.popen.pid) for name, i in self.fleet.instances.items()}
        return {
            process.pid: (name, process.memory_info().rss / MIB)
            for name, processes in families.items()
            for process in processes
            if is_alive(process)
        }

    def run(self, rounds, requests, victims):
        memory = []
        with self.fleet.policy(history_size=1000), self.fleet.kv_rule(self.cut_sometimes):
            for _ in range(rounds):
                with Traffic(self.one, threads=4, first=self.totals["requests"]) as traffic:
                    traffic.wait_for_more(requests // 4)
                    self.fleet[self.random.choice(victims)].kill_engine()
                    traffic.wait_for_more(requests - len(traffic.results))
                self.totals["requests"] += len(traffic.results)
                self.account(traffic.results)
                self.fleet.assert_clean()
                memory.append(self.memory())
        print(dict(self.totals))
        assert self.totals["TRANSFER_STATE_COMPLETED"] > 0.7 * rounds * requests
        assert self.totals["tokens pulled"] > 250 * rounds * requests
        assert self.totals["tokens recomputed"] < self.totals["tokens pulled"] / 20
        return memory


def test_a_short_soak(fleet, plain):
    Soak(fleet, plain).run(rounds=1, requests=100, victims=["decode-1"])


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_two_thousand_requests(fleet, plain):
    # One engine of each role is never killed, so that a leak in it has time to show.
    # vLLM's CPU kernels keep native memory for each batch size that they meet, with or without a
    # connector. Meeting every size first leaves only growth that comes with the requests.
    for name, size in itertools.product(("prefill-0", "decode-0"), range(1, TINY_CHUNK + 1)):
        warm([fleet[name]], greedy(token_ids(size, "size")))
    memory = Soak(fleet, plain).run(rounds=10, requests=200, victims=["prefill-1", "decode-1"])
    lives = {
        f"{memory[0][pid][0]} {pid}": [round(sample[pid][1]) for sample in memory]
        for pid in memory[0].keys() & memory[-1].keys()
    }
    print(*sorted(lives.items()), sep="\n")
    for name, sizes in lives.items():
        # Pools and the history fill up during the first half.
        growth = statistics.median(sizes[-3:]) - statistics.median(sizes[4:7])
        assert growth < max(5, 0.02 * sizes[-1]), f"{name} grew by {growth} MiB"


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_striped_prompts(fleet, plain):
    """With one client, the prefill engines are mostly idle when its next prompt comes."""
    soak, striped = Soak(fleet, plain), 0
    with striping(fleet), fleet.kv_rule(soak.cut_sometimes):
        for number, victim in enumerate(("prefill-0", "prefill-1", "decode-1"), 1):
            with Traffic(soak.one, threads=1, first=number * 100_000) as traffic:
                traffic.wait_for_more(50)
                fleet[victim].kill_engine()
                fleet.wait_ready()
                traffic.wait_for_more(100)
            ids = set(traffic.results) - {"left", "local"}
            striped += sum(fleet.final(name).HasField("stripe") for name in ids)
            soak.account(traffic.results)
            fleet.assert_clean()
    print(f"{striped} striped:", dict(soak.totals))
    assert striped > 200 and soak.totals["tokens recomputed"] < soak.totals["tokens pulled"] / 20
