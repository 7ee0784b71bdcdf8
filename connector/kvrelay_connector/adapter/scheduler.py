"""Translates between vLLM's scheduler and the engine's leases and loads."""

import logging
import time
from collections.abc import Collection, Iterable, Sequence

from vllm.config import SchedulerConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import Command, Conversation, Holdings, Report
from kvrelay_connector.adapter.checkpoints import Checkpoints
from kvrelay_connector.adapter.conversations import Conversations
from kvrelay_connector.adapter.endings import Endings
from kvrelay_connector.adapter.idle_blocks import IdleBlocks
from kvrelay_connector.adapter.leg_counts import LegCounts
from kvrelay_connector.adapter.lending import Lending
from kvrelay_connector.adapter.pacing import Pacing
from kvrelay_connector.adapter.prefixes import Prefixes
from kvrelay_connector.adapter.requests import prompt_of, unique_prompt
from kvrelay_connector.adapter.samples import Samples
from kvrelay_connector.adapter.striping import Striping
from kvrelay_connector.layout.groups import Groups, Tables
from kvrelay_connector.state.engine_transfers import EngineTransfers
from kvrelay_connector.state.leg_times import LegTimes
from kvrelay_connector.state.messages import Instruction, Result, Settled
from kvrelay_connector.state.step_clock import StepClock
from kvrelay_connector.transport.command_sender import CommandSender
from kvrelay_connector.transport.sidecar_stream import SidecarLink
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.engine_config import REQUEST_ID, PrefixKeys, Ticket, take_param
from kvrelay_core.timing import duration, seconds

logger = logging.getLogger("vllm.kvrelay")


def start_loads_while_full(config: SchedulerConfig) -> None:
    """Give `--max-num-inflight-kv-loads` a default, in the releases that have it.

    Without one, an engine whose batch is full starts no load, though a load needs no place in the
    batch, and the source's blocks stay pinned. One load for each place can refill the whole batch.
    """
    option = "max_num_inflight_kv_loads"
    if hasattr(config, option) and getattr(config, option) is None:
        setattr(config, option, config.max_num_seqs)


class _EnginePool:
    """vLLM's block pool as a `BlockPinner`."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool

    def pin(self, block_ids: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[block_id] for block_id in block_ids])

    def unpin(self, block_ids: Sequence[int]) -> None:
        self._pool.free_blocks(self._pool.blocks[block_id] for block_id in block_ids)

    def free(self) -> int:
        return self._pool.get_num_free_blocks()


class ConnectorScheduler:
    """The connector's side in vLLM's scheduler. Its public methods run on the engine's thread."""

    def __init__(
        self,
        sidecar: str,
        engine: types.Engine,
        groups: Groups,
        pool: BlockPool,
        pacing: Pacing,
        endings: Endings,
    ) -> None:
        self.pacing = pacing
        self.transfers = EngineTransfers(_EnginePool(pool), groups, len(engine.ranks))
        self.lending = Lending(pool, groups, endings, self.transfers.leases)
        self._pool, self._can_stripe = pool, engine.stripe_tokens > 0
        self._groups, self._endings = groups, endings
        # Pins keep a prefix in the cache, but not the window or the state that goes with it.
        self._resumes_in_pins = pool.enable_caching and groups.can_rewind
        self._prefixes = Prefixes(pool, groups)
        self._striping = Striping(pool, groups.block_size, self.transfers, self._prefixes, pacing)
        self._checkpoints = Checkpoints(pool, groups, len(engine.ranks))
        self._samples = Samples(pool, groups)
        self._conversations = Conversations(pool, groups, self._prefixes.cached_keys)
        self.cached_keys = self._prefixes.cached_keys
        self.counts = LegCounts(groups.cache_granularity, self.cached_keys)
        self._legs: dict[str, tuple[Request, int]] = {}
        """Each unfinished request that has a ticket, with its transfer's end, by request id."""
        self._times = LegTimes()
        self._before_first_token: dict[str, Request] = {}
        self._step_clock = StepClock()
        self._idle_blocks = IdleBlocks(pool)
        credentials = ClusterCredentials.from_env()
        cached_keys = self._prefixes.cached_keys if pool.enable_caching else None
        self._command_sender = CommandSender(engine, credentials)
        holdings, obey = self._holdings, self._obey_at_once
        self._link = SidecarLink(sidecar, credentials.token, engine, holdings, cached_keys, obey)

    def add(self, request: Request) -> None:
        self._step_clock.request_added(time.monotonic())
        prefix = PrefixKeys.from_params(request.kv_transfer_params)
        ticket = Ticket.from_params(request.kv_transfer_params)
        answers = ticket is None or ticket.leg == "decode"
        reported_as = prefix.request_id if prefix and answers else ""
        self.pacing.add(request, reported_as, self._link.timings.token_gap_objective)
        if prefix and self._pool.enable_caching:
            self._prefixes.add(request, prefix)
            if answers:
                self._conversations.add(request, prefix)
        if ticket:
            self._admit(request, ticket)
        self.counts.add(request, ticket, prefix)
        if name := take_param(request.kv_transfer_params, REQUEST_ID, str):
            source_of = "" if answers or not ticket else ticket.transfer_id
            self._times.add(time.monotonic(), request.request_id, name, source_of)
            self._before_first_token[request.request_id] = request

    def _admit(self, request: Request, ticket: Ticket) -> None:
        end_token = self._endings.end_token(request)
        prompt = prompt_of(request) if end_token else unique_prompt(request)
        end_token = end_token or prompt.tokens
        self._legs[request.request_id] = request, end_token
        self.transfers.timings = self._link.timings
        now = time.monotonic()
        if ticket.leg == "decode":
            self._samples.add(now, request.request_id, ticket.transfer_id, prompt)
        # A sample that arrives after its transfer has ended gets a copy, and opens no second load.
        if not self._samples.can_copy(request.request_id):
            self.transfers.admit(now, request.request_id, ticket, prompt, end_token)
        if ticket.cached_only:
            self.lending.add(request, ticket)
            return
        if ticket.stripe:
            span = self._endings.stripe(request, ticket) if self._can_stripe else range(0)
            self.transfers.stripes.add(request.request_id, ticket.stripe, prompt, span)
            end_token = span.stop or end_token
        if head := self._endings.head(request, ticket):
            self.transfers.leases.end_early(request.request_id, end_token := head)
            self._legs[request.request_id] = request, end_token
        if ticket.leg == "prefill" and end_token < prompt.tokens:
            self._endings.stop_source(request, end_token)

    def may_load(self, request: Request) -> bool:
        request_id = request.request_id
        return self.transfers.loads.expects(request_id) or self._samples.can_copy(request_id)

    def match(self, request: Request, cached_tokens: int) -> int | None:
        if self.lending.holds_back(request.request_id):
            return None
        if self.transfers.loads.expects(request.request_id):
            # An order that came during the last step lets its load begin in this one.
            self._handle_commands()
        tokens = self.transfers.match(request.request_id, cached_tokens)
        return self._samples.match(request.request_id, cached_tokens) if tokens == 0 else tokens

    def admits(self, request: Request, cached_tokens: int, tokens_to_load: int) -> bool:
        """Whether a stripe, and the token gap objective, let a waiting request begin now."""
        has_turn = self._striping.admits(request.request_id, tokens_to_load)
        is_admitted = has_turn and self.pacing.admits(request, cached_tokens, tokens_to_load)
        if not is_admitted:
            self.transfers.loads.put_off(request.request_id)
        return is_admitted

    def reserve(self, request: Request, tables: Tables) -> None:
        if self.transfers.loads.is_synchronous(request.request_id):
            self._striping.reserve(request, tables)
            self.counts.reserved(request.request_id, copies=False)
            return
        self._times.passed(time.monotonic(), "load_start_ms", [request.request_id])
        self.counts.reserved(request.request_id, copies=self._samples.can_copy(request.request_id))
        if self._samples.can_copy(request.request_id):
            self._samples.copy_into(request.request_id, tables)
        else:
            self._begin_pull(request, tables)
        self._prefixes.allocated(tables)
        # vLLM would tell the client that the pulled tokens were cached, though someone computed
        # them for this very request. Correcting that here corrects it on every route.
        if (stats := request.prefill_stats) and not self.transfers.loads.is_loan(
            request.request_id
        ):
            stats.num_cached_tokens = stats.num_local_cached_tokens

    def loads_from_tier(self, request: Request, tables: Tables) -> None:
        """vLLM has allocated these blocks for another connector to fill."""
        self.counts.waits_for_tier(request.request_id)
        self._prefixes.allocated(tables)

    def loads_ended(self, request_ids: Collection[str]) -> None:
        self._times.passed(time.monotonic(), "load_end_ms", request_ids)
        self.pacing.loads_ended(request_ids)

    def scheduled(self, request: Request) -> None:
        """The engine computes the request from here on, and loads nothing more for it."""
        self.transfers.loads.forgo(request.request_id)
        self._samples.scheduled(request.request_id)

    def finish(self, request: Request) -> None:
        self.pacing.forget(request.request_id)
        self._idle_blocks.note_use(time.monotonic())
        self._conversations.finish(time.monotonic(), request)
        self.counts.forget(request.request_id)
        if self._before_first_token.pop(request.request_id, None):
            self._link.send(self._times.end(time.monotonic(), [request.request_id]))
        if self._legs.pop(request.request_id, None) is not None:
            self.lending.forget(request.request_id)
            self.transfers.request_finished(request.request_id)
            self._samples.request_finished(request.request_id)
            self._link.send(self.transfers.take_reports())

    def prepare_step(self, step: SchedulerOutput) -> None:
        """Apply the commands and deadlines that are due, and announce what this step computes."""
        now = time.monotonic()
        self._step_clock.step_begun(now)
        self._times.passed(now, "compute_start_ms", (r.req_id for r in step.scheduled_new_reqs))
        self._handle_commands()
        if self._link.attached:
            self.transfers.expire(now)
        else:
            self.transfers.expire_all()

        if not self._resumes_in_pins:
            # A preempted leg would need a second copy of its blocks, and wait behind its own pins.
            for request_id in step.preempted_req_ids or ():
                self.transfers.leases.cut_short(request_id, "preempted")

        for counted in self.counts.count(step):
            self.transfers.report(Report(leg_counted=counted))
        self.lending.prepare_step(step)
        self._striping.prepare_step(step)
        state = step.kv_connector_block_state
        for request_id in self.transfers.leases.growing_requests:
            if state and (tables := state.get_block_ids(request_id)):
                self._announce(request_id, tables, step)
        self._prefixes.observe(step)

    def plan_step(self, step: SchedulerOutput) -> list[Instruction]:
        patience = self.transfers.timings.lease_duration
        copies = self._samples.plan_step(time.monotonic(), step, patience)
        self._prefixes.allocated(run.block_ids for copy in copies for run in copy.copies)
        instructions = [*self.transfers.plan_step(), *copies]
        self._striping.step_planned(step)
        self._link.send(self.transfers.take_reports())
        return instructions

    def pace(self, step: SchedulerOutput) -> None:
        self.pacing.step_scheduled(time.monotonic(), step, self._link.timings.token_gap_objective)

    def end_step(self) -> None:
        now, token_gap = time.monotonic(), self._link.timings.token_gap_objective
        begun = [name for name, it in self._before_first_token.items() if it.num_output_tokens]
        for name in begun:
            del self._before_first_token[name]
        self._link.send([*self.pacing.step_ended(now, token_gap), *self._times.end(now, begun)])

    def record(self, results: Iterable[Result]) -> None:
        for result in results:
            kept_tokens = self.transfers.loads.record(result)
            if isinstance(result, Settled):
                self._checkpoints.settle(result)
            if kept_tokens is not None:
                self._samples.settle(time.monotonic(), result.transfer_id, kept_tokens)
                self._striping.load_ended(result.transfer_id, is_right=kept_tokens > 0)
        self._link.send(self.transfers.take_reports())

    def keeps_engine_awake(self) -> bool:
        """Whether an engine without requests must go on stepping.

        vLLM asks only when it has no request to run or to clean up, and it always asks before it
        sleeps. So the answer False is also how the connector learns that the engine is idle.
        """
        busy = self.transfers.busy or self._samples.holding
        if not busy:
            self._step_clock.went_idle()
            self.pacing.meter.went_idle()
        return busy

    def close(self) -> None:
        self._link.close()
        self._command_sender.close()

    def _holdings(self) -> Holdings:
        """The content of a heartbeat. The sidecar link's thread calls this, also during a step."""
        holdings = self.transfers.holdings()
        holdings.idle_seconds.extend(self._idle_blocks.seconds(time.monotonic()))
        if (age := self._step_clock.age(time.monotonic())) is not None:
            holdings.step_age.CopyFrom(duration(age))
        return holdings

    def _obey_at_once(self, command: Command) -> Report | None:
        """Carry out a command that cannot wait for a step. The sidecar link's thread calls this."""
        kind = command.WhichOneof("kind")
        try:
            if kind == "answer_keys":
                self._conversations.hold_answer(command.answer_keys)
            elif kind == "next_conversation":
                since = time.monotonic() - seconds(command.next_conversation.max_age)
                return Report(conversation=self._conversations.take_latest(since))
            else:
                self._command_sender.deliver(command)
        except Exception:  # It would end the stream to the sidecar, and with it every transfer.
            logger.exception("kvrelay could not carry out %s", kind)
        return Report(conversation=Conversation()) if kind == "next_conversation" else None

    def _begin_pull(self, request: Request, tables: Tables) -> None:
        end_token = self.transfers.loads.end_token(request.request_id)
        checkpoint = self._checkpoints.reserve(request, end_token)
        self.transfers.loads.reserve(request.request_id, tables, checkpoint)
        is_whole = len(self.transfers.loads.groups_filled(request.request_id)) == len(tables)
        self._samples.pull_into(request.request_id, tables if is_whole else ())
        if checkpoint:
            self._prefixes.allocated(run.block_ids for run in checkpoint.blocks)

    def _handle_commands(self) -> None:
        self.transfers.timings = self._link.timings
        for received in self._link.receive():
            self.transfers.handle_command(received.time, received.command)

    def _announce(self, request_id: str, tables: Tables, step: SchedulerOutput) -> None:
        leg, end_token = self._legs[request_id]
        computed = leg.num_computed_tokens + step.num_scheduled_tokens[request_id]
        if request_id in (stripes := self.transfers.stripes):
            stripes.announce(request_id, computed, tables, step.total_num_scheduled_tokens)
            return
        if computed < leg.num_prompt_tokens:
            # A leg that runs past the transfer's end would write to the last block during its read.
            computed = min(computed, end_token - 1)
        windows = (
            table[index]
            for group, table in zip(self._groups, tables, strict=True)
            if group.window
            for index in group.needed(0, min(computed, end_token), end_token)
        )
        if self._pool.null_block.block_id in windows:
            # A cache hit brings a window without the few tokens that multi-module MTP adds to it.
            self.transfers.leases.cut_short(request_id, "its cache lacked a window's start")
            return
        if computed == end_token:
            self._checkpoints.keep_final_state(leg, end_token, tables)
        checkpoint = self._checkpoints.find(leg, end_token)
        self.transfers.leases.announce(
            request_id, computed, tables, step.total_num_scheduled_tokens, checkpoint
        )
