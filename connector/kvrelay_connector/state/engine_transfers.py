"""All transfers that one engine takes part in, as its scheduler sees them."""

import math

from kvrelay.v1.connector_pb2 import Command, Holdings, PoolUsage, Report
from kvrelay_connector.layout.groups import Groups
from kvrelay_connector.state.effects import Effects
from kvrelay_connector.state.leases import BlockPinner, Leases
from kvrelay_connector.state.loads import Loads
from kvrelay_connector.state.messages import Instruction
from kvrelay_connector.state.prompt import Prompt
from kvrelay_connector.state.stripes import Stripes
from kvrelay_core.engine_config import Ticket
from kvrelay_core.timing import Timings

# A step that outlasts this many heartbeats counts as hung.
_MAX_HEARTBEATS_PER_STEP = 300


class EngineTransfers:
    """An engine's leases, where it is the source, and its loads, where it is the sink.

    It takes requests from vLLM and commands from the control plane. It gives instructions for the
    workers in `plan_step`, and reports for the control plane in `take_reports`.
    """

    def __init__(self, pool: BlockPinner, groups: Groups, ranks: int) -> None:
        self.timings = Timings()
        self._effects = Effects()
        self.leases = Leases(pool, groups, self._effects)
        self.loads = Loads(groups, ranks, self._effects)
        self.stripes = Stripes(pool, self.leases, self.loads)
        self._pool = pool
        self._reported_pins = 0
        self._loads_first = False
        """Whether only loads may get blocks, for the reason that `match` gives."""
        self._heartbeats_in_step = self._extra_progress = 0
        """Heartbeats during this step, and all heartbeats that have counted as progress."""

    @property
    def busy(self) -> bool:
        """Whether the engine must keep stepping, though it may have no request."""
        return bool(self.leases or self.loads or self._effects.instructions)

    def admit(
        self, now: float, request_id: str, ticket: Ticket, prompt: Prompt, end_token: int
    ) -> None:
        """Open the lease and the load that a leg's ticket names, for the tokens up to `end_token`.

        The `prompt_tokens` of every report is this `end_token`, and not the prompt's length: the
        control plane compares it with the end of the last chunk.
        """
        expires = now + self.timings.lease_duration
        if ticket.leg == "prefill":
            self.leases.open(request_id, ticket, prompt, end_token, expires)
        if ticket.load_id:
            self.loads.open(request_id, ticket.load_id, prompt, end_token, expires)

    @property
    def should_wait_for_blocks(self) -> bool:
        """Whether a running request that lacks a block should wait, and not preempt another."""
        return self.leases.will_free_blocks and not self._loads_first

    def match(self, request_id: str, cached_tokens: int) -> int | None:
        """The tokens that a waiting request will pull, or None to pass over it in this step.

        Two engines that prefill for each other can deadlock:

        1. On each, running requests grow into the room that admission had counted on for a load.
        2. Pinned blocks fill the rest, and stay pinned until the other engine's load has run.
        3. No running request can grow and finish, and one that is preempted blocks the queue.

        So while an engine with pins has a load that cannot begin, only loads get blocks.
        """
        tokens = self.loads.match(request_id, cached_tokens)
        return None if self._loads_first and not tokens else tokens

    def request_finished(self, request_id: str) -> None:
        self.leases.cut_short(request_id, "aborted")
        self.loads.request_finished(request_id)
        self.stripes.forget(request_id)

    def handle_command(self, received: float, command: Command) -> None:
        match command.WhichOneof("kind"):
            case "renewal":
                expires = received + self.timings.lease_duration
                self.leases.renew(command.renewal.lease_ids, expires)
                self.loads.renew(command.renewal.transfer_ids, expires)
            case "release":
                self.leases.release(command.release.lease_id)
            case "pull_order":
                self.loads.order(command.pull_order, self.timings.silence_timeout)
            case "abandon":
                self.loads.stop(command.abandon.transfer_id)

    def expire(self, now: float) -> None:
        self.leases.expire(now)
        self.loads.expire(now)

    def expire_all(self) -> None:
        """End every lease and load at once. Without a sidecar no renewal can come, so there is no
        point in waiting for their deadlines."""
        self.expire(math.inf)

    def plan_step(self) -> list[Instruction]:
        """What the workers must know before they run the step that has just been scheduled."""
        self.leases.unpin_revoked()
        self._loads_first = self.loads.count_step() and self.leases.will_free_blocks
        self._heartbeats_in_step = 0
        return self._effects.take_instructions()

    def report(self, report: Report) -> None:
        """Send a report in order with those of the leases and loads."""
        self._effects.reports.append(report)

    def take_reports(self) -> list[Report]:
        if self.leases.pinned_blocks != self._reported_pins:
            self._reported_pins = self.leases.pinned_blocks
            self._effects.reports.append(Report(usage=self._usage()))
        return self._effects.take_reports()

    def holdings(self) -> Holdings:
        """The content of a heartbeat. This changes no lease or load, so the sidecar link's thread
        can call it during a step.

        Workers report progress only at the end of a step, so a long step would look like a stalled
        load. Each heartbeat after a step's first therefore counts as progress. A connection that
        has really gone silent is noticed by the worker that reads it.
        """
        self._heartbeats_in_step += 1
        if 1 < self._heartbeats_in_step <= _MAX_HEARTBEATS_PER_STEP:
            self._extra_progress += 1
        progress = {load: n + self._extra_progress for load, n in self.loads.progress().items()}
        return Holdings(lease_ids=self.leases.ids(), load_progress=progress, usage=self._usage())

    def _usage(self) -> PoolUsage:
        return PoolUsage(pinned_blocks=self.leases.pinned_blocks, free_blocks=self._pool.free())
