"""Prometheus metrics. No label's value comes from a client, so clients cannot add series."""

import collections
from functools import partial

from prometheus_client import Counter
from prometheus_client.exposition import choose_encoder

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Pairing, Refusal, RefusalReason
from kvrelay.v1.connector_pb2 import LegCounted
from kvrelay_controlplane.base.effects import (
    AttemptFailed,
    Effect,
    FirstTokenTimed,
    RequestAnswered,
    TransferFinished,
)
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.shell.telemetry.gauges import (
    ClusterGauges,
    LeadershipGauges,
    per_instance_text,
)
from kvrelay_controlplane.transfers.records import FINAL_STATES
from kvrelay_controlplane.view import View
from kvrelay_core.metrics import MetricSet
from kvrelay_core.names import word, words
from kvrelay_core.reasons import LocalReason

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_RATIOS = (0.25, 0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4, 8)
_ERRORS = (0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2, 10)
_LEGS = ("prefill", "decode")
_ORIGINS = ("found", "loaded", "pulled", "computed")
_PLANNER_REASONS = (
    *(LocalReason.SHORT_PROMPT, LocalReason.CACHED_ON_DECODE, LocalReason.FASTER_ALONE),
    *(LocalReason.PACED, LocalReason.SPARE_PREFILL, LocalReason.NO_PREFILL, LocalReason.NO_DECODE),
    *(LocalReason.INCOMPATIBLE, LocalReason.LINK_DOWN),
)


class Metrics:
    """A leader's metrics, counted from the cluster's effects. Each term starts at zero."""

    def __init__(self, view: View, leadership: LeaderStatus) -> None:
        self._view = view
        metrics = _common_metrics(leadership)
        self._registry, counter = metrics.registry, metrics.counter
        self._registry.register(ClusterGauges(view))
        histogram = partial(metrics.histogram, buckets=_SECONDS)
        self._transfers = counter("transfers", "Finished transfers.", "state", "reason")
        self._failures = counter("attempt_failures", "Attempts that ended early.", "reason")
        self._local = counter("local_requests", "Requests sent to one engine.", "reason")
        self._refusals = counter("refusals", "Requests turned down.", "reason")
        self._cached = counter("tokens_cached", "Prompt tokens that decode engines already had.")
        self._pulled = counter("tokens_pulled", "Prompt tokens whose KV was pulled.")
        self._recomputed = counter("tokens_recomputed", "Prompt tokens that a failure cost.")
        self._bytes = counter("pulled_bytes", "Bytes in chunks that arrived whole.")
        self._exposed = histogram("exposed_seconds", "Transfer time that compute did not hide.")
        self._duration = histogram("transfer_seconds", "From pairing to a transfer's end.")
        self._wait = histogram("queue_wait_seconds", "A request's wait for admission.")
        self._prompt = counter("tokens_prompt", "Prompt tokens of finished transfers.")
        self._reused = counter("tokens_reused", "Those that prefill engines were known to have.")
        self._forecast = histogram("forecast_seconds", "The predicted time to first token.")
        self._overrun = histogram("forecast_ratio", "A transfer's time over that.", buckets=_RATIOS)
        self._error = histogram(
            "forecast_error_ratio",
            "A first token forecast's error, over the truth.",
            buckets=_ERRORS,
        )
        legs = counter(
            "leg_tokens", "Prompt tokens of legs, by their KV's origin.", "leg", "origin"
        )
        self._origins = {leg: [legs.labels(leg, origin) for origin in _ORIGINS] for leg in _LEGS}
        self._wasted = counter("tokens_wasted", "Computed, though the cluster held them.")
        self._lent = counter("tokens_lent", "Prompt tokens that were pulled from a lender's cache.")
        self._completed = self._transfers.labels("completed", "none")
        self._start_at_zero()

    def observe(self, effect: Effect) -> None:
        if isinstance(effect, TransferFinished):
            self._count_transfer(effect.transfer)
        elif isinstance(effect, RequestAnswered):
            self._count_answer(effect.answer, effect.waited)
        elif isinstance(effect, LegCounted):
            self._count_leg(effect)
        elif isinstance(effect, FirstTokenTimed):
            self._error.observe(abs(effect.forecast - effect.seconds) / effect.seconds)
        elif isinstance(effect, AttemptFailed):
            self._failures.labels(_reason(effect.attempt.failure)).inc()

    def scrape(self, accept: str = "") -> tuple[bytes, str]:
        """Return the body of a response to /metrics, and its content type."""
        encode, content_type = choose_encoder(accept)
        return per_instance_text(self._view).encode() + encode(self._registry), content_type

    def finished_by_state(self) -> dict[str, int]:
        return _totals(self._transfers, "state")

    def local_by_reason(self) -> dict[str, int]:
        return _totals(self._local, "reason")

    def _count_answer(self, answer: Pairing | Refusal, waited: float) -> None:
        if isinstance(answer, Refusal):
            self._refusals.labels(word(RefusalReason.DESCRIPTOR, answer.reason)).inc()
            return
        self._wait.observe(waited)
        if answer.local_reason:
            self._local.labels(answer.local_reason).inc()

    def _count_leg(self, counted: LegCounted) -> None:
        tokens, counters = (
            counted.tokens,
            self._origins["prefill" if counted.lease_id else "decode"],
        )
        for origin, counter in zip(_ORIGINS, counters, strict=True):
            if count := getattr(tokens, origin):
                counter.inc(count)
        if tokens.wasted:
            self._wasted.inc(tokens.wasted)

    def _count_transfer(self, transfer: admin.Transfer) -> None:
        attempts, seconds = transfer.attempts, transfer.duration_ms / 1000
        forecast = attempts[0].forecast
        stripe = transfer.stripe
        is_to_decode = not transfer.cached_only and stripe.index + 1 >= stripe.count
        if transfer.cached_only:
            self._lent.inc(transfer.tokens_pulled)
        elif is_to_decode:
            self._prompt.inc(transfer.prompt_tokens)
            self._reused.inc(min(forecast.prefill_tokens_cached, transfer.prompt_tokens))
            self._cached.inc(transfer.tokens_cached)
        self._pulled.inc(transfer.tokens_pulled)
        self._bytes.inc(transfer.bytes_pulled)
        self._duration.observe(seconds)
        if transfer.state != types.TRANSFER_STATE_COMPLETED:
            state = word(types.TransferState.DESCRIPTOR, transfer.state)
            self._transfers.labels(state, _reason(transfer.failure)).inc()
            self._recomputed.inc(transfer.tokens_recomputed)
            return
        self._completed.inc()
        if transfer.tokens_pulled and is_to_decode:
            self._exposed.observe(transfer.exposed_ms / 1000)
            # A retry or an empty transfer says nothing about the forecast's accuracy.
            if len(attempts) == 1 and (predicted := forecast.first_token_ms / 1000) > 0:
                self._forecast.observe(predicted)
                self._overrun.observe(seconds / predicted)

    def _start_at_zero(self) -> None:
        """Create each labelled series at 0.

        Prometheus's `rate` misses the increment that creates a series, so an alert would otherwise
        miss the first failure.
        """
        for reason in words(RefusalReason.DESCRIPTOR):
            self._refusals.labels(reason)
        for reason in _PLANNER_REASONS:
            self._local.labels(reason)
        _, *others = (word(types.TransferState.DESCRIPTOR, state) for state in FINAL_STATES)
        for reason in words(types.FailureReason.DESCRIPTOR):
            self._failures.labels(reason)
            for state in others:
                self._transfers.labels(state, reason)


def scrape_standby(leadership: LeaderStatus, accept: str) -> tuple[bytes, str]:
    """A standby omits the cluster's metrics, because zeros would look like an empty cluster."""
    encode, content_type = choose_encoder(accept)
    return encode(_common_metrics(leadership).registry), content_type


def _common_metrics(leadership: LeaderStatus) -> MetricSet:
    metrics = MetricSet("kvrelay")
    metrics.registry.register(LeadershipGauges(leadership))
    return metrics


def _reason(failure: types.Failure) -> str:
    return word(types.FailureReason.DESCRIPTOR, failure.reason) if failure.reason else "none"


def _totals(counter: Counter, label: str) -> dict[str, int]:
    totals: collections.Counter[str] = collections.Counter()
    for family in counter.collect():
        for sample in family.samples:
            if sample.name.endswith("_total") and sample.value:
                totals[sample.labels[label]] += int(sample.value)
    return totals
