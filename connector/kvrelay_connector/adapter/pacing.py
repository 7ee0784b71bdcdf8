"""Keeps an engine's steps within the token gap objective, and reports what they take.

vLLM reads `long_prefill_token_threshold` anew for each step, and gives no prompt more tokens than
that. Unlike a smaller budget for the whole step, this leaves room for streams and pulled requests.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping

from vllm.config import SchedulerConfig, VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from kvrelay.v1.connector_pb2 import Progress, Report
from kvrelay_connector.state.allowance import Allowance, Chunk
from kvrelay_connector.state.step_meter import StepMeter
from kvrelay_connector.state.step_reports import StepReports
from kvrelay_core.step_times import Work

logger = logging.getLogger("vllm.kvrelay")


def obstacle_to_pacing(vllm: VllmConfig) -> str:
    """The setting with which vLLM cannot cut a prompt at any token, or "" if there is none."""
    config = vllm.scheduler_config
    if not config.enable_chunked_prefill:
        return "chunked prefill is off"
    if config.disable_chunked_mm_input:
        return "--disable-chunked-mm-input is set"
    if config.long_prefill_token_threshold_adaptive:
        return "--long-prefill-token-threshold-adaptive is set"
    return ""


def tokens_in_a_step(config: SchedulerConfig) -> int:
    """The most that vLLM would at present compute of one prompt, in a step with no other."""
    budget: int = config.max_num_scheduled_tokens or config.max_num_batched_tokens
    return min(budget, config.long_prefill_token_threshold or budget)


class Pacing:
    """Follows every request of the engine, on the engine's thread."""

    def __init__(self, vllm: VllmConfig, chunk_alignment: int) -> None:
        self.meter = StepMeter()
        self.config = vllm.scheduler_config
        self._operators_limit = self.config.long_prefill_token_threshold or math.inf
        self._obstacle, self._warned = obstacle_to_pacing(vllm), False
        # The limit also binds a stream's draft tokens, and some models need more than one token.
        least = 1 + max(vllm.num_speculative_tokens, vllm.num_prefill_lookahead_tokens)
        self._allowance = Allowance(max(least, chunk_alignment + 1 if chunk_alignment > 1 else 1))
        self._reports = StepReports()
        self._requests: dict[str, Request] = {}
        self._followed: dict[str, str] = {}
        """For each request whose progress the control plane wants, the id that it knows."""
        self._loaded: set[str] = set()
        """The requests whose loads have ended. vLLM resumes them without asking a connector."""

    def add(self, request: Request, reported_as: str, token_gap: float) -> None:
        if not self._requests:  # The objective may have changed since the last step.
            self._plan(token_gap, {})
        self._requests[request.request_id] = request
        if reported_as:
            self._followed[request.request_id] = reported_as

    def forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)
        self._followed.pop(request_id, None)
        self._loaded.discard(request_id)

    def running(self) -> list[Request]:
        """The requests in the batch, including those that the coming step has just taken in."""
        return [it for it in self._requests.values() if it.status == RequestStatus.RUNNING]

    def loads_ended(self, request_ids: Iterable[str]) -> None:
        self._loaded.update(self._requests.keys() & request_ids)

    def admits(self, request: Request, cached_tokens: int, tokens_to_load: int) -> bool:
        """Whether a waiting request may begin in this step."""
        self._loaded.discard(request.request_id)
        return self._allowance.admits(_rest_of(request, cached_tokens), loads=tokens_to_load > 0)

    def step_scheduled(self, now: float, step: SchedulerOutput, token_gap: float) -> None:
        scheduled = step.num_scheduled_tokens
        streams = context = 0
        chunks = []
        for request_id, tokens in scheduled.items():
            request = self._requests[request_id]
            if _tokens_left(request, start := request.num_computed_tokens) > 1:
                chunks.append((start, tokens))
            else:
                streams, context = streams + 1, context + start
        work = Work(streams, context)
        for chunk in chunks:
            work = work.with_chunk(*chunk)
        # A stripe's step also waits for another engine, so its time says nothing of this one's.
        self.meter.step_scheduled(now, Work() if step.has_sync_kv_loads else work)
        self._loaded -= scheduled.keys()
        self._allowance.step_scheduled()
        self._plan(token_gap, scheduled)  # vLLM may schedule another step before this one ends.

    def step_ended(self, now: float, token_gap: float) -> Iterator[Report]:
        self.meter.step_ended(now, token_gap)
        self._plan(token_gap, {})
        if times := self._reports.step_times(now, self.meter.times):
            yield Report(step_times=times.to_proto())
        if tokens_left := self._reports.progress(now, self._progress()):
            yield Report(progress=Progress(tokens_left=tokens_left))

    def _plan(self, token_gap: float, uncounted: Mapping[str, int]) -> None:
        """Set the next step's limit. vLLM has yet to add `uncounted` to its requests' progress."""
        if token_gap and self._obstacle and not self._warned:
            self._warned = True
            logger.warning("kvrelay cannot keep to token_gap_objective: %s", self._obstacle)
        streams = context = 0
        begun, loading = [], []
        for request_id, request in self._requests.items() if token_gap else ():
            if request.status == RequestStatus.RUNNING or request_id in self._loaded:
                start = request.num_computed_tokens + uncounted.get(request_id, 0)
                if _tokens_left(request, start) > 1:
                    begun.append(_rest_of(request, start))
                elif request.max_tokens > 1:
                    streams, context = streams + 1, context + start
            elif request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                loading.append(_rest_of(request, 0))
        token_gap = 0.0 if self._obstacle else token_gap
        meter, work = self.meter, Work(streams, context)
        self._allowance.plan(meter.times, token_gap, work, begun, loading, meter.drift)
        limit = min(self._allowance.each or math.inf, self._operators_limit)
        self.config.long_prefill_token_threshold = 0 if limit == math.inf else int(limit)

    def _progress(self) -> dict[str, int]:
        """The tokens left of each followed prompt that is being computed, or has just been."""
        tokens_left = {}
        for request_id, name in list(self._followed.items()):
            request = self._requests[request_id]
            if request.num_output_tokens:
                tokens_left[name] = 0
                del self._followed[request_id]
            elif request.status == RequestStatus.RUNNING:
                tokens_left[name] = max(1, _tokens_left(request, request.num_computed_tokens))
        return tokens_left


def _rest_of(request: Request, computed: int) -> Chunk:
    return Chunk(computed, _tokens_left(request, computed), answers=request.max_tokens > 1)


def _tokens_left(request: Request, computed: int) -> int:
    """1 or less for a stream. One that was preempted has its output to compute again too."""
    return request.num_tokens - computed
