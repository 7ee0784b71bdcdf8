"""A transfer's life when nothing breaks, and whose deadline runs at each step."""

import pytest

from kvrelay.v1.connector_pb2 import Holdings
from kvrelay.v1.types_pb2 import OVERLAP_LAYER, OVERLAP_NONE
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


def test_a_transfer_from_start_to_end():
    s = Scenario("g", "p0", "d0", checksum=True)
    question = m.ask("r1", 900, traceparent=m.TRACEPARENT)
    assert s.say("g", question) == ["g: r1 on d0, t1 from p0 under l1"]
    leg = s.legs["r1"]
    assert s.say("d0", m.waiting(leg)) == []
    assert s.state(leg) == "paired"
    assert s.say("p0", m.announced(leg, 0, 512)) == ["d0: pull 0-512 of l1, attempt 1"]
    assert s.state(leg) == "announced"
    assert s.say("d0", m.reserved(leg)) == []
    assert s.state(leg) == "pulling"
    assert s.say("d0", m.arrived(leg, 0, 512)) == []
    assert s.state(leg) == "paired"
    assert s.say("p0", m.announced(leg, 512, 1000)) == ["d0: pull 512-1000 of l1, attempt 1"]
    assert s.say("d0", m.arrived(leg, 512, 1000, exposed_ms=7)) == []
    assert s.load() == {"p0": 1, "d0": 1}
    assert s.say("d0", m.loaded(leg)) == ["p0: release l1", "g: t1 completed"]
    assert s.load() == {"d0": 1}
    assert s.say("g", m.done("r1")) == []
    assert s.load() == {}

    record = s.record(leg)
    assert (record.prompt_tokens, record.tokens_pulled, record.bytes_pulled) == (1000, 1000, 10**6)
    assert (record.exposed_ms, record.trace_id, record.request_id) == (7, m.TRACE_ID, "client-r1")
    order = s.commands("pull_order", "d0")[0]
    assert (order.read_token, order.incarnation) == (leg.read_token, "p0-engine-1")
    assert (order.ranks[0].address, order.prompt_digest) == ("p0:9000", b"digest")
    assert (order.overlap, order.checksum, order.transport) == (OVERLAP_LAYER, True, "tcp")
    assert leg.read_token.encode() not in record.SerializeToString()


def test_chunks_wait_for_the_load_and_for_each_other():
    s = Scenario("g", "p0", "d0")
    leg = s.pair()
    assert s.say("p0", m.announced(leg, 0, 256), m.announced(leg, 256, 512)) == []
    assert s.say("d0", m.waiting(leg)) == ["d0: pull 0-256 256-512 of l1, attempt 1"]
    assert s.say("p0", m.announced(leg, 768, 1000)) == []
    assert s.say("p0", m.announced(leg, 512, 768)) == ["d0: pull 512-768 768-1000 of l1, attempt 1"]


def test_an_empty_transfer_completes_and_stops_the_prefill():
    s = Scenario("g", "p0", "d0")
    leg = s.pair()
    assert s.say("d0", m.loaded(leg, 0, cached=896)) == [
        "p0: release l1",
        "g: t1 completed, stop prefill",
    ]
    assert s.say("p0", m.announced(leg, 0, 512)) == ["p0: release l1"]
    assert s.say("d0", m.waiting(leg), m.loaded(leg, 0)) == ["d0: abandon t1"]
    assert s.record(leg).tokens_cached == 896


def test_timelines_are_moved_onto_the_transfers_clock():
    s = Scenario("g", "p0", "d0")
    s.wait(10)
    leg = s.pulling()
    s.wait(1)
    s.say("d0", m.arrived(leg, 0, 512, at=-20, elapsed_ms=900))
    (chunk,) = s.record(leg).attempts[0].chunks
    assert chunk.compute_start_ms == pytest.approx(80)
    assert list(chunk.layer_pulled_ms) == pytest.approx([95, 105])


def test_holdings_renew_what_is_wanted_and_free_the_rest():
    s = Scenario("g", "p0", "p1", "d0")
    leg = s.pulling()
    assert s.say("p0", Holdings(lease_ids=[leg.lease_id, "old"])) == [
        "p0: release old",
        "p0: renew l1",
    ]
    assert s.say("d0", Holdings(load_progress={leg.transfer_id: 0, "old": 9})) == [
        "d0: abandon old",
        "d0: renew t1",
    ]
    assert s.say("p1", Holdings(lease_ids=[leg.lease_id])) == ["p1: release l1"]


def test_holdings_stand_in_for_a_lost_load_waiting():
    s = Scenario("g", "p0", "d0")
    leg = s.pair()
    s.say("p0", m.announced(leg, 0, 512))
    assert s.say("d0", Holdings(load_progress={leg.transfer_id: 0})) == [
        "d0: pull 0-512 of l1, attempt 1",
        "d0: renew t1",
    ]


def test_a_slow_pull_lives_and_a_stalled_one_ends():
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    for progress in range(1, 10):
        assert s.wait(29) == []
        s.say("d0", Holdings(load_progress={leg.transfer_id: progress}))
    assert s.wait(29) == []
    s.say("d0", Holdings(load_progress={leg.transfer_id: 9}))
    s.say("p0", m.announced(leg, 512, 1000))
    assert s.wait(1) == [
        "d0: abandon t1",
        "g: t1 recomputed (stalled), stop prefill",
        "p0: release l1",
    ]


@pytest.mark.parametrize("why", ["arrived", "cached", "overlap none"])
def test_with_nothing_to_pull_it_is_the_prefill_engines_queue_that_is_timed(why):
    s = Scenario("g", "p0", "d0", overlap=OVERLAP_NONE if why == "overlap none" else OVERLAP_LAYER)
    leg = s.pair()
    s.say("p0", m.announced(leg, 0, 512))
    s.say("d0", m.waiting(leg), m.reserved(leg, cached=512 if why == "cached" else 0))
    if why == "arrived":
        s.say("d0", m.arrived(leg, 0, 512))
    assert s.wait(119) == []
    assert "g: t1 recomputed (queue_timeout), stop prefill" in s.wait(1)


def test_each_chunk_renews_a_long_prefill():
    s = Scenario("g", "p0", "d0", overlap=OVERLAP_NONE)
    leg = s.pair()
    for start in range(0, 896, 128):
        assert s.wait(100) == []
        s.say("p0", m.announced(leg, start, start + 128))
    assert s.state(leg) == "paired"


def test_the_answer_may_overtake_the_end_of_the_load():
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    s.say("p0", m.announced(leg, 512, 1000))
    assert s.say("g", m.done("r1")) == ["p0: release l1"]
    s.say("d0", m.arrived(leg, 0, 512), m.arrived(leg, 512, 1000), m.loaded(leg))
    assert s.state(leg) == "completed"
    assert len(s.record(leg).attempts[0].chunks) == 2


def test_the_prefill_legs_success_may_overtake_its_last_announcement():
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    assert s.say("g", m.leg_ended(leg, 200)) == []
    s.say("p0", m.announced(leg, 512, 1000))
    assert s.wait(10) == []


def test_every_message_may_come_twice():
    s = Scenario("g", "p0", "d0")
    assert s.say("g", m.ask("r1"), m.ask("r1")) == ["g: r1 on d0, t1 from p0 under l1"] * 2
    leg = s.legs["r1"]
    s.say("d0", *[m.waiting(leg)] * 2)
    assert s.say("p0", *[m.announced(leg, 0, 1000)] * 2) == ["d0: pull 0-1000 of l1, attempt 1"]
    s.say("d0", *[m.reserved(leg), m.arrived(leg, 0, 1000)] * 2)
    assert s.say("d0", *[m.loaded(leg)] * 2) == ["p0: release l1", "g: t1 completed"]
    assert s.say("g", m.done("r1"), m.done("r1"), m.ask("r1")) == []
    assert s.record(leg).bytes_pulled == 10**6
    assert s.load() == {}


def test_only_the_holder_of_a_lease_or_a_load_is_believed():
    s = Scenario("g", "p0", "d0", "d1")
    leg = s.pulling()
    before = s.record(leg)
    assert s.say("d1", m.announced(leg, 512, 1000), m.lease_ended(leg, "lease_lapsed")) == [
        "d1: release l1"
    ]
    assert s.say("d1", m.arrived(leg, 0, 512), m.pull_failed(leg)) == ["d1: abandon t1"] * 2
    assert s.say("d1", m.loaded(leg), m.leg_ended(leg, 500), m.done("r1", answered=False)) == []
    assert s.record(leg) == before


def test_history_is_bounded_by_count_and_by_size(monkeypatch):
    s = Scenario("g", "p0", "d0", history_size=3)

    def remembered_after(*names):
        for name in names:
            s.complete(s.pulling(name))
        return [name for name, leg in s.legs.items() if s.record(leg)]

    assert remembered_after("r1", "r2", "r3", "r4") == ["r2", "r3", "r4"]
    two_records = 2.5 * s.record(s.legs["r4"]).ByteSize()
    monkeypatch.setattr("kvrelay_controlplane.transfers.records.MAX_HISTORY_BYTES", two_records)
    assert remembered_after("r5") == ["r4", "r5"]
