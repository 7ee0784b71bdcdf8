"""How long requests go without disaggregation when the leader or a member of etcd is lost.

Two control planes with the default policy, a three-member etcd, and real engines under load.
"""

import contextlib
import itertools
import secrets
import shutil
import signal
import time
from dataclasses import dataclass

from benchmarks.figures import Figure
from tests.engines.answers import ask, greedy, token_ids
from tests.engines.checks import assert_pulled
from tests.engines.elected import elected
from tests.engines.fleet import Fleet
from tests.engines.models import tiny_args, tiny_model
from tests.engines.processes import family, frozen
from tests.engines.traps import Traffic

ROUNDS = 3
TOKENS = 300
WATCH_SECONDS = 6
LIMIT_SECONDS = 5


@dataclass
class Served:
    sent: float
    answered: float
    answer: object


def run(logs):
    if not shutil.which("etcd"):
        raise RuntimeError("etcd is not on PATH: `.ci/run` shows where to get it")
    with contextlib.closing(Fleet(logs, spare=True)) as fleet:
        for name in ("prefill-0", "decode-0"):
            fleet.serve(name, tiny_model(), tiny_args())
        fleet.wait_ready()
        with elected(fleet, logs, durable=True) as planes:
            return [
                Figure(
                    f"longest gap in disaggregation: {name}",
                    "s",
                    [longest_gap(fleet, planes, fault) for _ in range(ROUNDS)],
                    LIMIT_SECONDS,
                    every_sample=True,
                )
                for name, fault in FAULTS
            ]


def longest_gap(fleet, planes, fault):
    """From the sending of one disaggregated request to the answer of the next that was sent.

    So it includes a whole request. Any request that fails ends the run.
    """
    leader, body = planes.by_address[planes.settle().leader], greedy(token_ids(TOKENS, "gap"), 2)
    gateways = [instance.http for instance in fleet.instances.values()]

    def one(n):
        sent = time.perf_counter()
        answer = ask(gateways[n % 2], body | {"cache_salt": secrets.token_hex(8)})
        return Served(sent, time.perf_counter(), answer)

    with Traffic(one) as traffic:
        traffic.wait_for_more(10)
        with fault(leader, planes.etcd):
            time.sleep(WATCH_SECONDS)
            assert_pulled(fleet.transfer(traffic.wait_for_more(4)[-1].answer), TOKENS)
        traffic.wait_for_more(10)
    planes.settle()
    fleet.assert_clean()
    paired = [s for s in traffic.results if s.answer.headers["x-kvrelay-mode"] == "disaggregated"]
    paired.sort(key=lambda served: served.sent)
    return max(b.answered - a.sent for a, b in itertools.pairwise(paired))


@contextlib.contextmanager
def ended(processes, signum=signal.SIGKILL):
    for process in processes:
        process.signal(signum)
    yield


FAULTS = [
    ("the leader is killed", lambda leader, _: ended([leader])),
    ("the leader freezes, and later wakes", lambda leader, _: frozen(family(leader.popen.pid))),
    ("the leader gets SIGTERM", lambda leader, _: ended([leader], signal.SIGTERM)),
    ("etcd's own leader is killed", lambda _, etcd: ended([etcd.raft_leader()])),
    ("all of etcd is killed", lambda _, etcd: ended(etcd.members)),
]
