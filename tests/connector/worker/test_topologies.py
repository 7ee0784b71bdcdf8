"""Whole engines of connector workers, unequal in some way, over real TCP connections."""

import contextlib
import threading
import time

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import ChunkArrived, PullFailed, PullOrder
from kvrelay_connector.state.messages import Begin, Grant, Order, Revoke, Settled, Stop
from kvrelay_connector.worker.connector_worker import ConnectorWorker
from kvrelay_core.address import Address, listen
from kvrelay_core.credentials import ClusterCredentials
from tests.connector.shards import CONTENT, Engine, Model, Shape
from tests.engines.processes import eventually
from tests.kv_proxy import Cut, KvProxy

TOKENS = 24
ROW_BYTES = CONTENT * 4


class Served(Engine):
    def __init__(self, stack, model, shape, seed):
        super().__init__(model, shape, TOKENS, seed)
        self.seed = seed
        self.workers, self.proxies = {}, {}
        self._results = {place: [] for place in self.shards}
        for place, shard in self.shards.items():
            listener = listen("the test", Address("127.0.0.1", 0))
            proxy = KvProxy(Address(*listener.getsockname()))
            worker = ConnectorWorker(
                shard.cache, listener, ClusterCredentials(), incarnation="life", tp_rank=place[1]
            )
            self.proxies[place] = stack.enter_context(contextlib.closing(proxy))
            self.workers[place] = stack.enter_context(contextlib.closing(worker))

    def apply(self, *instructions):
        for worker in self.workers.values():
            worker.apply(instructions)

    def compute(self, *ends, attempt=1):
        """Compute the prompt in chunks with these ends, and give the order that pulls them."""
        chunks = [self.chunk(*span) for span in zip([0, *ends], [*ends, TOKENS], strict=True)]
        self.write()
        for chunk in chunks:
            self.apply(Grant("l", "secret", chunk))
            for worker in self.workers.values():
                worker.publisher.finish_step()
        return self.order(*chunks, attempt=attempt)

    def order(self, *chunks, attempt=1):
        ranks = [
            types.Rank(pp=pp, tp=tp, address=str(proxy.address))
            for (pp, tp), proxy in self.proxies.items()
        ]
        lease = {"lease_id": "l", "read_token": "secret", "incarnation": "life"}
        source = {"ranks": ranks, "topology": self.topology, "chunks": chunks}
        order = PullOrder(transfer_id="t", attempt=attempt, checksum=True, **lease, **source)
        return Order(order, silence_timeout=30)

    def begin(self, cached=0):
        return Begin("t", "r", self.runs(cached), cached, TOKENS)

    def results(self, kind):
        """Each rank's results of one kind so far."""
        for place, worker in self.workers.items():
            self._results[place] += worker.puller.take_results()
        return [[r for r in results if isinstance(r, kind)] for results in self._results.values()]

    def wait_for(self, kind):
        """Each rank's first result of one kind."""

        def firsts():
            results = self.results(kind)
            assert all(results), self._results
            return [first for first, *_ in results]

        return eventually(firsts, timeout=30, interval=0.002)

    def holds(self, start=0):
        """Whether it has the prompt from `start` on, and nothing else."""
        return (
            self.contents()
            == Engine(self.model, self.shape, TOKENS, self.seed).write(start).contents()
        )


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        seeds = iter(range(10))
        yield lambda model, **shape: Served(stack, model, Shape(**shape), next(seeds))


def cut_at(start_token):
    def rule(passing):
        if passing.read.chunk.start_token == start_token:
            raise Cut

    return rule


@pytest.mark.parametrize(
    ("heads", "source", "reader"),
    [
        (4, {"tp": 4}, {"tp": 2}),
        (4, {}, {"tp": 4, "layout": "BLNH"}),
        (6, {"tp": 3, "layout": "LHBN"}, {"tp": 2}),
        (2, {"tp": 4}, {}),
        (2, {}, {"tp": 4}),
        (1, {"tp": 4}, {"tp": 2}),
        (2, {"cuts": (1, 2)}, {}),
        (2, {"cuts": (2,), "tp": 2}, {"tp": 4}),
        (2, {"block_size": 4}, {"block_size": 6, "kernel_blocks": 2}),
        (2, {"block_size": 8, "tp": 2}, {"block_size": 2}),
    ],
    ids=str,
)
def test_each_rank_gets_its_share_once(serve, heads, source, reader):
    p, d = serve(Model("fff", heads), **source), serve(Model("fff", heads), **reader)
    cached = d.shape.block_size
    d.apply(d.begin(cached), p.compute(8, 16))

    assert d.wait_for(Settled) == [Settled("t", "r", TOKENS, [])] * d.shape.tp
    assert d.holds(cached)
    share = 3 * (TOKENS - cached) * max(1, heads // d.shape.tp) * ROW_BYTES
    for arrivals in d.results(ChunkArrived):
        assert [arrival.timeline.end_token for arrival in arrivals] == [8, 16, 24]
        assert sum(arrival.bytes_pulled for arrival in arrivals) == share


def test_only_the_window_and_the_last_state_move(serve):
    p, d = serve(Model("swfw"), cuts=(2,), tp=2), serve(Model("swfw"), tp=2)
    d.apply(d.begin(), p.compute(8))

    d.wait_for(Settled)
    assert d.holds()
    moved = [arrival.bytes_pulled for arrival in d.results(ChunkArrived)[0]]
    assert moved == [8 * ROW_BYTES, (16 + 2 * 8) * ROW_BYTES + d.model.state(0, 2, 0).nbytes]


def test_a_hybrid_crosses_tensor_parallel_sizes_and_the_rest_of_its_last_block_is_zeroed(serve):
    p, d = serve(Model("sf"), tp=4, block_size=4), serve(Model("sf"), block_size=10)
    last_block = d.shards[0, 0].tensors[1][d.tables[0][-1]]
    last_block.fill_(-1)  # What a former owner left, which a kernel could read as NaN.
    d.apply(d.begin(), p.compute(8))

    assert d.wait_for(Settled)[0].arrived_tokens == TOKENS
    assert d.contents() == Engine(d.model, d.shape, TOKENS, d.seed).write(0, TOKENS).contents()


def test_a_chunk_with_no_blocks_still_arrives(serve):
    p, d = serve(Model("ww")), serve(Model("ww"))
    d.apply(d.begin(), p.compute(8))
    assert d.wait_for(Settled)[0].arrived_tokens == TOKENS
    assert d.results(ChunkArrived)[0][0].bytes_pulled == 0
    assert d.holds()


def test_attention_does_not_wait_for_a_recurrent_layer_before_it(serve):
    p, d = serve(Model("sf")).write(), serve(Model("sf"))
    passed = threading.Event()
    p.proxies[0, 0].rule = lambda _: passed.set()
    p.apply(Grant("l", "secret", p.chunk()))
    d.apply(d.begin(), p.order(p.chunk()))
    p.workers[0, 0].publisher.layer_computed(1)
    assert passed.wait(30)

    p.workers[0, 0].publisher.finish_step()
    timeline = d.wait_for(ChunkArrived)[0].timeline
    assert timeline.layer_pulled_ms[1] < timeline.layer_pulled_ms[0]
    assert d.holds()


def test_a_stage_is_read_while_the_next_has_not_begun(serve):
    p, d = serve(Model("fff"), cuts=(2,)).write(), serve(Model("fff"))
    first, second = p.workers.values()
    p.apply(Grant("l", "secret", p.chunk()))
    d.apply(d.begin(), p.order(p.chunk()))
    first.publisher.finish_step()

    def first_stage_arrived():
        assert d.shards[0, 0].tensors[1].count_nonzero() == TOKENS * 2 * CONTENT

    eventually(first_stage_arrived, timeout=30, interval=0.002)
    time.sleep(0.02)
    assert d.results(ChunkArrived) == [[]]

    second.publisher.finish_step()
    (arrived,) = d.wait_for(ChunkArrived)
    computed, pulled = arrived.timeline.layer_computed_ms, arrived.timeline.layer_pulled_ms
    assert len(computed) == len(pulled) == 3
    assert pulled[0] <= pulled[1] < pulled[2] and computed[1] < computed[2]
    assert d.holds()


def test_a_chunk_counts_only_if_every_rank_vouches_for_it(serve):
    p, d = serve(Model(), tp=2), serve(Model())
    p.proxies[0, 1].rule = lambda passing: (
        passing.read.chunk.start_token == 8 and p.workers[0, 1].apply([Revoke("l")])
    )
    d.apply(d.begin(), p.compute(8))
    assert d.wait_for(PullFailed)[0].failure.reason == types.FAILURE_REASON_LEASE_LAPSED

    d.apply(Stop("t"))
    assert d.wait_for(Settled) == [Settled("t", "r", 8, d.tables[0][2:])]


def test_one_cut_ends_the_reads_of_the_other_stages(serve):
    p, d = serve(Model(), cuts=(1,)), serve(Model())
    p.proxies[0, 0].rule = cut_at(0)
    p.apply(Grant("l", "secret", p.chunk()))
    p.workers[0, 0].publisher.finish_step()
    d.apply(d.begin(), p.order(p.chunk()))
    assert d.wait_for(PullFailed)[0].failure.reason == types.FAILURE_REASON_LINK_FAILED

    d.apply(serve(Model(), tp=2).compute(attempt=2))
    assert d.wait_for(Settled)[0].arrived_tokens == TOKENS
    assert d.holds() and len(d.results(PullFailed)[0]) == 1


def test_a_block_that_a_cut_leaves_half_filled_is_missing(serve):
    p, d = serve(Model(), block_size=4), serve(Model(), block_size=8)
    p.proxies[0, 0].rule = cut_at(12)
    d.apply(d.begin(), p.compute(12))
    d.wait_for(PullFailed)
    d.apply(Stop("t"))
    assert d.wait_for(Settled) == [Settled("t", "r", 8, d.tables[0][1:])]


def test_the_next_attempt_can_come_from_an_engine_with_larger_blocks(serve):
    p, other, d = (serve(Model(), block_size=size) for size in (4, 8, 8))
    p.proxies[0, 0].rule = cut_at(12)
    d.apply(d.begin(), p.compute(12))
    d.wait_for(PullFailed)
    d.apply(other.compute(8, attempt=2))

    d.wait_for(Settled)
    spans = [(a.timeline.start_token, a.timeline.end_token) for a in d.results(ChunkArrived)[0]]
    assert spans == [(0, 12), (8, 24)]
    assert d.holds()


def test_after_a_cut_every_group_names_its_missing_blocks(serve):
    p, d = serve(Model("fsw")), serve(Model("fsw"))
    p.proxies[0, 0].rule = cut_at(8)
    d.apply(d.begin(), p.compute(8))
    d.wait_for(PullFailed)
    d.apply(Stop("t"))
    full, state, window = d.tables
    assert d.wait_for(Settled)[0].missing_block_ids == [*full[2:], *state[-1:], *window[-2:]]


def edited(order, edit):
    copy = PullOrder()
    copy.CopyFrom(order.order)
    edit(copy)
    return Order(copy, order.silence_timeout)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda o: o.chunks[0].blocks[1].block_ids.__setitem__(0, 99), "does not cover"),
        (lambda o: o.chunks[0].blocks.pop(), "group 1 has no blocks for tokens 16 to 24"),
        (lambda o: o.ranks.pop(), "no address for stage 1, rank 0"),
        (lambda o: o.ClearField("topology"), "topology is malformed"),
        (lambda o: o.topology.ClearField("tp_size"), "topology is malformed"),
        (lambda o: setattr(o.topology.formats[0].sharding, "heads", 4), "kv_heads differs: 4 for"),
        (lambda o: setattr(o.topology, "tp_size", 2), "no address for stage 0, rank 1"),
    ],
)
def test_an_order_that_does_not_fit_fails_with_its_cause_and_writes_nothing(serve, edit, cause):
    p, d = serve(Model("fw"), cuts=(1,)), serve(Model("fw"))
    before = d.contents()
    d.apply(d.begin(), edited(p.compute(), edit))
    assert cause in d.wait_for(PullFailed)[0].failure.detail
    d.apply(Stop("t"))
    assert d.wait_for(Settled)[0].arrived_tokens == 0
    assert d.contents() == before
