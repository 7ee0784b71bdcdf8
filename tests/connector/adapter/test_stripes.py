"""Stripes on vLLM's own scheduler. Each engine steps on a thread, since it waits for the others.

The toy model checks each block that it reads, so a step that did not wait for a layer is spoilt.
"""

import contextlib
import functools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kvrelay.v1 import connector_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.adapter.layer_hooks import LayerHooks
from kvrelay_core.engine_config import Ticket
from kvrelay_core.stripes import Stripe
from tests.connector import toy_model
from tests.connector.adapter.test_layer_hooks import as_ordinary_attention
from tests.connector.families import BLOCK
from tests.connector.transfers import finish, fresh, host_tier, pull_order, warm

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

STRIPE = 2 * BLOCK
WITH_HOOKS = as_ordinary_attention(0, 1)


@pytest.fixture(autouse=True)
def spoilt(monkeypatch):
    """The layers that read wrong KV. A real model would go on, and so does the toy here."""
    names, compute = [], toy_model.Layer.compute

    def compute_anyway(layer, *args):
        try:
            compute(layer, *args)
        except AssertionError:
            names.append(layer.name)

    monkeypatch.setattr(toy_model.Layer, "compute", compute_anyway)
    return names


@pytest.fixture
def engine(engine):
    return functools.partial(engine, edit=WITH_HOOKS)


class Striped:
    """One prompt's legs, with the test as their gateway and their control plane."""

    def __init__(self, ring, decode, prompt, count, *, name="s", edit=lambda order: None):
        self.ids, self._edit = [f"{name}{n}" for n in range(count)], edit
        self.engines = [ring[n % len(ring)] for n in range(count)] + [decode]
        self.pulled, self.failures, self.announced = Counter(), [], []
        for n, lease in enumerate(self.ids):
            load = self.ids[n - 1] if n else ""
            stripe = Stripe(n, count, STRIPE)
            ticket = Ticket("prefill", lease, lease, "secret", False, BLOCK, load, stripe=stripe)
            self.engines[n].add(lease, prompt, 1, ticket.to_params())
        self.answer = decode.add(name, prompt, 3, Ticket("decode", self.ids[-1]).to_params())

    @property
    def computed(self):
        return [engine.computed[name] for engine, name in zip(self.engines, self.ids, strict=False)]

    def relay(self, report):
        body = getattr(report, kind := report.WhichOneof("kind"))
        if getattr(body, "transfer_id", "") not in self.ids:
            return
        place = self.ids.index(body.transfer_id)
        source, sink = self.engines[place : place + 2]
        if kind == "chunk_announced":
            self.announced.append((place, body.chunk.end_token))
            order = pull_order(source, body)
            order.pull_order.end_token, order.pull_order.is_head = body.end_token, True
            self._edit(order.pull_order)
            sink.link.command(order)
        elif kind == "load_finished":
            self.pulled[place] = body.tokens_pulled
            source.link.command(pb.Command(release=pb.Release(lease_id=body.transfer_id)))
        elif kind in ("lease_ended", "pull_failed"):
            self.failures.append((place, body.failure))

    def give_up(self):
        """Stop every source leg, and have the decode engine compute the rest."""
        from vllm.v1.request import RequestStatus

        for engine, name in zip(self.engines, self.ids, strict=False):
            engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
            engine.link.command(pb.Command(release=pb.Release(lease_id=name)))
        self.engines[-1].link.command(pb.Command(abandon=pb.Abandon(transfer_id=self.ids[-1])))


def run(*prompts, until=lambda: False):
    """Step every engine until all are idle, or `until` holds."""
    engines = list(dict.fromkeys(engine for prompt in prompts for engine in prompt.engines))
    over, deadline = threading.Event(), time.monotonic() + 60

    def step(engine):
        while not over.wait(0.0005):
            engine.step()
        engine.settle()

    def relay():
        for engine in engines:
            while engine.link.reports:
                report = engine.link.reports.pop(0)
                for prompt in prompts:
                    prompt.relay(report)

    with ThreadPoolExecutor(len(engines)) as threads, contextlib.ExitStack() as stack:
        stack.callback(over.set)
        stepping = [threads.submit(step, engine) for engine in engines]
        while not (until() or all(engine.idle for engine in engines)):
            assert time.monotonic() < deadline and not any(it.done() for it in stepping)
            relay()
            time.sleep(0.0005)
    for it in stepping:
        it.result()
    relay()


def cached_tokens(engine, prompt):
    """How much of the prompt the engine finds. The toy model checks all of that."""
    finish(engine, engine.add(name := f"again {len(engine.computed)}", [*prompt, 5]))
    assert engine.used_blocks == 0
    return len(prompt) + 1 - engine.computed[name]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("length", [5 * STRIPE + 1, 6 * STRIPE - 1, 6 * STRIPE, 7 * STRIPE + 1])
def test_each_token_is_computed_once_and_then_cached(engine, spoilt, size, length):
    *ring, d = (engine() for _ in range(size + 1))
    run(it := Striped(ring, d, prompt := fresh(length), 6))
    assert it.answer.num_output_tokens == 3 and not it.failures
    assert (sum(it.computed), it.pulled[5], d.computed["s"]) == (length, length, 1)
    assert all(it.pulled[n] <= (size - 1) * STRIPE for n in range(size, 5))
    assert [end for place, end in it.announced if place == 5] == [
        Stripe(n, 6, STRIPE).span(length, BLOCK).stop for n in range(size - 1, 6, size)
    ]
    assert cached_tokens(ring[-1], prompt) == length // BLOCK * BLOCK and not spoilt


def test_each_engine_pulls_only_what_it_lacks_of_a_cached_prefix(engine, spoilt):
    a, b, d = engine(), engine(), engine()
    prompt = fresh(6 * STRIPE)
    warm(a, prompt[: 2 * STRIPE])
    warm(b, prompt[:STRIPE])
    run(it := Striped([a, b], d, prompt, 4))
    assert it.computed == [STRIPE] * 4 and not (spoilt or it.failures)
    assert [it.pulled[n] for n in range(4)] == [2 * STRIPE, STRIPE, STRIPE, 6 * STRIPE]


def test_two_prompts_that_go_round_the_same_engines_in_opposite_directions(engine, spoilt):
    a, b, d = engine(), engine(), engine()
    first = Striped([a, b], d, fresh(6 * STRIPE), 6)
    second = Striped([b, a], d, fresh(6 * STRIPE), 6, name="t")
    run(first, second)
    for it in (first, second):
        assert (it.computed, it.pulled[5], it.failures) == ([STRIPE] * 6, 6 * STRIPE, [])
    assert not spoilt and a.used_blocks == b.used_blocks == 0


def refused(order):
    order.read_token = "not the lease's"


def never_granted(order):
    """The source stays alive, and waits for a grant under this lease."""
    order.lease_id = "unknown"


@pytest.mark.parametrize("lost", [1, 2])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [(refused, types.FAILURE_REASON_LEASE_LAPSED), (never_granted, types.FAILURE_REASON_STALLED)],
)
def test_nothing_of_a_lost_stripe_is_cached_or_confirmed(engine, spoilt, fault, reason, lost):
    a, b, d = engine(), engine(), engine()
    sink = (a, b)[(lost + 1) % 2]
    sink.link.timings = replace(sink.link.timings, silence_timeout=1)
    prompt = fresh(6 * STRIPE)
    it = Striped([a, b], d, prompt, 6, edit=lambda o: o.transfer_id == f"s{lost}" and fault(o))
    # Nobody stops the later stripes until the one that follows the spoilt one has failed too.
    run(it, until=lambda: lost + 2 in dict(it.failures))
    assert dict(it.failures)[lost].reason == reason and spoilt
    it.give_up()
    run(it)

    spoilt.clear()
    assert it.answer.num_output_tokens == 3 and it.pulled[5] <= (lost + 1) * STRIPE
    assert cached_tokens(sink, prompt) == lost * STRIPE
    assert cached_tokens(b if sink is a else a, prompt) == (lost + 1) * STRIPE
    assert cached_tokens(d, prompt) == 6 * STRIPE and not spoilt


def test_a_step_that_called_no_hook_is_not_confirmed(engine, monkeypatch):
    a, b, d = engine(), engine(), engine()
    monkeypatch.setattr(LayerHooks, "layer_begins", lambda *_: None)
    it = Striped([a, b], d, prompt := fresh(2 * STRIPE), 2)
    run(it, until=lambda: 1 in dict(it.failures))
    assert "did not wait" in dict(it.failures)[0].detail
    it.give_up()
    run(it)
    assert it.pulled[1] == 0 and cached_tokens(b, prompt) == 0


def test_a_load_that_reaches_the_workers_after_its_step_is_not_confirmed(engine, monkeypatch):
    a, b, d = engine(), engine(), engine()
    monkeypatch.setattr(b.scheduler.connector._scheduler._striping, "step_planned", lambda _: None)
    it = Striped([a, b], d, prompt := fresh(2 * STRIPE), 2)
    run(it, until=lambda: 1 in dict(it.failures))
    it.give_up()
    run(it)
    assert it.pulled[1] == 0 and cached_tokens(b, prompt) == 0


def test_a_request_that_comes_later_waits_for_the_stripes(engine, spoilt):
    a, b, d = engine(), engine(), engine()
    it = Striped([a, b], d, fresh(4 * STRIPE), 4)
    later = b.add("later", fresh(5), 8)
    run(it, until=lambda: later.num_output_tokens)
    assert it.computed == [STRIPE] * 4
    run(it)
    assert later.num_output_tokens == 8 and not (it.failures or spoilt)


@pytest.mark.parametrize("why", ["has begun on another request", "cannot cut"])
def test_an_engine_declines(engine, why):
    a, b, d = engine(), engine(), engine()
    if is_busy := "another" in why:
        b.add("stream", fresh(5), 40)
        b.step()
    it = Striped([a, b], d, fresh(2 * STRIPE if is_busy else BLOCK), 2)
    run(it, until=lambda: 1 in dict(it.failures))
    failure = dict(it.failures)[1]
    assert failure.reason == types.FAILURE_REASON_NOT_TRANSFERABLE and why in failure.detail
    it.give_up()
    run(it)
    assert it.computed[1] == 0 and it.answer.num_output_tokens == 3


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        ({}, ""),
        ({"speculation": "ngram"}, ""),
        ({"family": "window"}, "windows or states"),
        ({"family": "recurrent"}, "windows or states"),
        ({"speculation": "mtp"}, "draft model"),
        ({"edit": as_ordinary_attention(0)}, "before some of its layers"),
        ({"caching": False}, "prefix cache is off"),
        ({"siblings": host_tier()}, "lower tier"),
        ({"stages": 2}, "pipeline stages"),
    ],
)
def test_an_engine_says_why_it_computes_no_stripes(start, options, obstacle):
    described = start(**{"edit": WITH_HOOKS} | options).description
    assert described.stripe_tokens == (0 if obstacle else STRIPE)
    assert obstacle in described.stripe_obstacle and bool(obstacle) == bool(
        described.stripe_obstacle
    )
