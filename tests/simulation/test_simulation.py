from collections import Counter

import pytest

from kvrelay.v1.admin_pb2 import ON_FAILURE_FAIL
from kvrelay.v1.kv_pb2 import Receipt
from kvrelay.v1.types_pb2 import TRANSFER_STATE_FAILED
from kvrelay_connector.state.exports import Reading
from kvrelay_connector.state.leases import Leases
from kvrelay_connector.state.loads import Loads
from kvrelay_connector.state.pulls import Pulls
from kvrelay_controlplane.controllers.cache_sync import CacheSync
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.planning import objective_search, striping
from kvrelay_controlplane.planning.loans import Loans
from kvrelay_controlplane.transfers import deadlocks
from kvrelay_controlplane.transfers.tracker import Tracker
from kvrelay_sidecar.cluster.directory import Directory
from kvrelay_sidecar.gateway.budget import Budget
from kvrelay_sidecar.gateway.failover import Failover
from kvrelay_sidecar.gateway.placement import Placement
from tests.simulation.loop import Violation
from tests.simulation.world import World

pytestmark = pytest.mark.slow

SEEDS = range(600)
UNTIL_CAUGHT = range(4000)
"""A planted bug usually shows within a hundred seeds, but any change to a plan reshuffles them."""


def run_all(seeds=SEEDS):
    totals = Counter()
    for seed in seeds:
        try:
            totals += World(seed).run()
        except Exception as error:
            error.add_note(f"replay it: python -m tests.simulation --replay {seed}")
            raise
    return totals


def test_the_invariants_hold_through_every_kind_of_ending():
    totals = run_all()
    assert totals["answered"] + totals["refused or left"] == 12 * len(SEEDS)
    endings = ("completed", "recomputed", "failed", "cancelled", "retried")
    failovers = ("restarted", "continued", "given up")
    others = ("cached_on_decode", "rebalanced", "handed over", "lease lapsed", "load lapsed")
    contained = ("suspected", "tried another", "rested", "stalled")
    chains = ("lender, D", "lender, P, D", "D, P, D", "calm runs")
    loans = ("loan missed", "loan recomputed", "loan failed", "loan cancelled")
    stripes = ("striped", "unstriped", "stripe spoilt")
    moves = (
        "stream moved",
        "stream stayed",
        "conversation moved",
        "conversation stayed",
        "drained",
    )
    for outcome in (*endings, *failovers, *others, *contained, *chains, *loans, *moves, *stripes):
        assert totals[outcome] >= 5, totals


def test_the_invariants_hold_where_sources_leave_tails_even_without_a_queue(monkeypatch):
    monkeypatch.setattr(objective_search, "TAIL_QUEUE", -1)
    seeds = [seed for seed in range(800) if World(seed).has_objectives]
    assert run_all(seeds)["head and tail"] >= 20


def test_two_striped_prompts_on_the_same_engines_never_wait_for_each_other(monkeypatch):
    """The planner takes only idle engines, but one that has just taken over can err about that."""
    monkeypatch.setattr(striping, "_is_idle", lambda _: True)
    totals = run_all([seed for seed in range(3000) if World(seed).has_stripes])
    assert totals["stripes of two prompts"] >= 100 and totals["calm runs"] >= 50, totals
    assert totals["stripe declined"] >= 5, totals


def test_a_seed_replays_exactly():
    first, second = [], []
    World(7, first.append).run()
    World(7, second.append).run()
    assert first == second and len(first) > 100


def confirm_without_looking(self, now):
    return Receipt(compute_start_ago_ms=1)


def settle_without_waiting(self, pull):
    return pull.over


def match_without_an_order(self, request_id, cached_tokens, match=Loads.match):
    tokens = match(self, request_id, cached_tokens)
    if tokens is None and not (load := self._by_request[request_id]).reserved:
        return load.prompt.tokens - cached_tokens
    return tokens


def finish_without_telling_the_control_plane(self, finish=Placement.finish, **outcome):
    return finish(self, **outcome)[:-1]


def replace_a_source_without_stopping_it(self, now, leg, run_source=Placement._run_source):
    return run_source(self, now, leg)[-1:]


def wait_on_for_a_lost_control_plane(self, control_lost=Placement.control_lost):
    return [] if self.asking else control_lost(self)


def lend_blocks_in_the_wrong_order(self, request_id, end_token, runs, lend=Leases.lend):
    runs[0].block_ids.reverse()
    lend(self, request_id, end_token, runs)


def treat_a_loan_as_on_failure_says(self, transfer, failure, give_up=Tracker.give_up):
    if transfer.is_loan and self._context.policy.on_failure == ON_FAILURE_FAIL:
        self.end(transfer, TRANSFER_STATE_FAILED, failure, fail_request=True)
    else:
        give_up(self, transfer, failure)


def trust_a_layer_that_never_came(self, layer):
    for pull in self._in_step:
        pull.unused_layers.discard(layer)


def take_every_engine_for_a_new_one(self, *status, take_status=Instance.take_status):
    take_status(self, *status)
    self.takes_loans = True


@pytest.mark.parametrize(
    ("owner", "name", "bug", "caught_as"),
    [
        (Reading, "confirm", confirm_without_looking, "1: a token came from the wrong KV"),
        (Pulls, "_can_settle", settle_without_waiting, "2: a read wrote to blocks"),
        (Loads, "match", match_without_an_order, "6: a sink reserved blocks before its source"),
        (CacheSync, "check", lambda *_: None, "the index never learnt"),
        (Placement, "finish", finish_without_telling_the_control_plane, "3: .* never ended"),
        (
            Placement,
            "_run_source",
            replace_a_source_without_stopping_it,
            "4: a source leg outlived",
        ),
        (Placement, "control_lost", wait_on_for_a_lost_control_plane, "9: a request waited"),
        (
            Failover,
            "to_avoid",
            lambda self: self._unfit([]),
            "3: a request went back to an instance",
        ),
        (Budget, "charge", lambda *_: None, "8: a request's harm spread"),
        (Tracker, "_puts_off", lambda *_: False, "8: a request's harm spread"),
        (Directory, "too_short", lambda *_: [], "8: a leg went where it cannot fit"),
        (Leases, "lend", lend_blocks_in_the_wrong_order, "1: a token came from the wrong KV"),
        (Tracker, "give_up", treat_a_loan_as_on_failure_says, "5: a loan failed a client's"),
        (Instance, "take_status", take_every_engine_for_a_new_one, "a released engine"),
        (Leases, "doubt", lambda *_: None, "1: .* the wrong KV"),
        (Pulls, "use", trust_a_layer_that_never_came, "1: the prefix cache took the wrong KV"),
    ],
    ids=[
        "no lease check after the read",
        "freeing before I/O stops",
        "reserving on decode first",
        "missing the last cache update",
        "not reporting a request's end",
        "leaving a replaced source leg running",
        "waiting for a pairing from a lost control plane",
        "forgetting which instances failed",
        "not counting lost engines",
        "recovering before the gateway has counted",
        "ignoring the engines' context lengths",
        "lending the wrong blocks",
        "failing a request for its loan",
        "giving a released engine a chain",
        "a receipt for what was computed from unconfirmed KV",
        "confirming a load that a step did not wait for",
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug, caught_as):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(Violation, match=caught_as):
        run_all(UNTIL_CAUGHT)


def calm_seeds():
    return (seed for seed in UNTIL_CAUGHT if World(seed).is_calm)


def can_lend_without_room(self, instance, request, *_):
    return instance.takes_loans and instance.working_incarnation


@pytest.mark.parametrize("claimed", ["nothing", "what the index knows"])
def test_a_circular_wait_is_caught_if_a_lender_claims_too_little(monkeypatch, claimed):
    def fit_claim(self, transfer):
        if transfer.is_loan and claimed == "nothing":
            self._ledger.drop(transfer.lease.claim)

    monkeypatch.setattr(Tracker, "_fit_claim", fit_claim)
    monkeypatch.setattr(Loans, "_can_lend", can_lend_without_room)
    monkeypatch.setattr(World, "estimate", lambda _, tokens: tokens)
    monkeypatch.setattr(deadlocks, "may_close_a_circle", lambda *_: False)
    with pytest.raises(Violation, match="with no fault"):
        run_all(calm_seeds())


def test_a_circle_that_low_estimates_close_is_broken_and_would_otherwise_be_caught(monkeypatch):
    with pytest.raises(Violation, match="with no fault"):
        for seed in calm_seeds():
            monkeypatch.undo()
            if run_all([seed])["circle broken"]:
                monkeypatch.setattr(deadlocks, "may_close_a_circle", lambda *_: False)
                run_all([seed])
    assert deadlocks.may_close_a_circle.__name__ == "<lambda>", "it failed with the rule in force"
