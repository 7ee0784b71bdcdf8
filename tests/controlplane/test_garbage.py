"""No message, however wrong or ill-timed, stops the control plane or makes it leak."""

import inspect
import random
import sys

import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.json_format import MessageToJson

from kvrelay.v1.cluster_pb2 import JoinRequest
from kvrelay.v1.connector_pb2 import Holdings, Progress
from kvrelay.v1.types_pb2 import StepTimes
from kvrelay_controlplane.base.effects import TransferChanged, TransferFinished
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Account, Claim
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.shell.telemetry.metrics import Metrics
from kvrelay_controlplane.transfers.ends import Lease, Load
from kvrelay_controlplane.transfers.transfer import Attempt, Transfer
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario

NAMES = ["g", "p0", "p1", "b0", "d0", "d1"]
A = m.prefix(1)
FEATURES = ["FEATURE_LOANS", "FEATURE_PACING", "FEATURE_TAILS"]
SHORT_WAITS = {"queue_timeout": 8, "stall_timeout": 3, "step_timeout": 1}
ODD_VALUES = {
    FieldDescriptor.CPPTYPE_STRING: ["", "x" * 5000, "\0\n", *NAMES],
    FieldDescriptor.CPPTYPE_UINT32: [0, 1, 512, 2**32 - 1],
    FieldDescriptor.CPPTYPE_UINT64: [0, 2**64 - 1],
    FieldDescriptor.CPPTYPE_INT64: [-(2**63), 2**63 - 1],
    FieldDescriptor.CPPTYPE_DOUBLE: [float("nan"), float("inf"), -1e300, 0, 1e-300, 9000],
    FieldDescriptor.CPPTYPE_FLOAT: [float("nan"), float("inf"), -1e30, 1e-30],
    FieldDescriptor.CPPTYPE_ENUM: [0, 1, 5, 77],
    FieldDescriptor.CPPTYPE_BOOL: [False, True],
}


def spoil(message, rng):
    for field in message.DESCRIPTOR.fields:
        if field.is_repeated or field.type == FieldDescriptor.TYPE_BYTES:
            continue
        if field.message_type and message.HasField(field.name):
            spoil(getattr(message, field.name), rng)
        elif not field.message_type and rng.random() < 0.05:
            setattr(message, field.name, rng.choice(ODD_VALUES[field.cpp_type]))
    return message


def something_to_say(s, rng, requests):
    name, request = rng.choice(NAMES), rng.choice(requests)
    choices = [
        ("g", m.ask(request, avoid=[name])),
        (
            name,
            m.status(
                name,
                rng.choice(["ready"] * 6 + ["silent", "starting", "draining"]),
                features=FEATURES,
            ),
        ),
        ("g", m.ask(request, prefix={"keys": A.keys, "end_tokens": [2**32 - 1, 0, 5]})),
        (name, m.cache(rng.randrange(9), A, rng.choice([A, None]), complete=rng.random() < 0.3)),
        ("g", m.ask(request, prefix=A)),
        ("g", m.ask(request, prefix=A, move={"holder": name})),
        (name, JoinRequest(handed_over={})),
        (name, StepTimes(fixed=0.02, per_stream=0.002, per_token=0.001, margin=1, step_margin=1)),
        (name, Progress(tokens_left={request: rng.choice([0, 500, 2**32 - 1])})),
        (name, JoinRequest()),
        (name, m.register(name)),
    ]
    if (leg := s.legs.get(request)) and (record := s.record(leg)):
        start, end = rng.choice([(0, 512), (512, 1000)])
        attempt = rng.randint(1, 2)
        choices += [
            *[(leg.prefill, m.announced(leg, start, end))] * 3,
            *[(record.decode, m.arrived(leg, start, end, attempt=attempt))] * 3,
            *[(record.decode, m.waiting(leg)), (record.decode, m.reserved(leg))] * 2,
            (leg.prefill, m.lease_ended(leg, "lease_lapsed")),
            (record.decode, m.pull_failed(leg, attempt=attempt)),
            (record.decode, m.loaded(leg)),
            (name, Holdings(lease_ids=[leg.lease_id], load_progress={leg.transfer_id: end})),
            ("g", m.leg_ended(leg, rng.choice([0, 200, 400]))),
            ("g", m.done(request, rng.random() < 0.5)),
        ]
    sender, message = rng.choice(choices)
    return sender, spoil(message, rng)


def check_counters(transfer):
    """The invariants that transfer.py states."""
    assert transfer.end_token <= transfer.prompt_tokens
    for attempt in transfer.attempts:
        lease, load = attempt.lease, attempt.load
        assert 0 <= attempt.ordered <= lease.announced <= lease.end_token <= lease.prompt_tokens
        assert 0 <= lease.computed <= lease.end_token
        assert all(
            a.end_token <= min(attempt.ordered, load.held) for a in attempt.arrivals.values()
        )


@pytest.fixture
def foreign_writes(monkeypatch):
    """The assignments to an object from outside the file that defines its class."""
    found = set()

    def watch(cls):
        # A dataclass's own __init__ is compiled from a string.
        own_files = inspect.getfile(cls), "<string>"

        def assign(self, name, value):
            if (file := sys._getframe(1).f_code.co_filename) not in own_files:
                found.add(f"{file} assigns to {cls.__name__}.{name}")
            object.__setattr__(self, name, value)

        monkeypatch.setattr(cls, "__setattr__", assign)

    for cls in (Instance, Account, Claim, Transfer, Attempt, Lease, Load):
        watch(cls)
    return found


def test_a_foreign_write_is_noticed(foreign_writes):
    Load("d0").held = 1
    assert foreign_writes == {f"{__file__} assigns to Load.held"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_garbage_leaves_nothing_behind(seed, foreign_writes):
    objectives = {"first_token_objective": 5, "token_gap_objective": 0.03} if seed % 2 else {}
    rng, s = random.Random(seed), Scenario(max_queued=2, **SHORT_WAITS, **objectives)
    for name in NAMES:
        s.join(name, features=FEATURES)
    for step in range(400):
        s.say(*something_to_say(s, rng, [f"r{step // 20 + ahead}" for ahead in range(2)]))
        for transfer in s.cluster._tracker.live.values():
            check_counters(transfer)
        if step % 20 == 0:
            s.wait(rng.uniform(0, 3))
            name = rng.choice(NAMES)
            if rng.random() < 0.5:
                s.leave(name)
            s.join(name, life=rng.randint(1, 2), features=rng.choice([FEATURES] * 3 + [[]]))
    s.wait(30)
    assert (s.cluster.view.live_transfers, s.cluster.view.queued_requests) == (0, 0)
    s.leave("g")
    assert s.load() == {}
    assert foreign_writes == set()

    began = {e.transfer.id for e in s.effects if isinstance(e, TransferChanged)}
    finished = [e.transfer for e in s.effects if isinstance(e, TransferFinished)]
    assert began
    assert sorted(transfer.id for transfer in finished) == sorted(began)
    assert not any(odd in MessageToJson(t) for t in finished for odd in ("NaN", "Infinity"))
    metrics = Metrics(s.cluster.view, LeaderStatus(""))
    for effect in s.effects:
        metrics.observe(effect)
    assert sum(metrics.finished_by_state().values()) == len(began)
