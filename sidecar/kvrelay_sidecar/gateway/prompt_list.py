"""Serves a list of prompts as one request for each, so that each has its own transfer."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import Raw
from msgspec.structs import replace
from multidict import CIMultiDict

from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.calls import Answer
from kvrelay_sidecar.api.eligibility import PROMPTS_AT_ONCE
from kvrelay_sidecar.api.merging import StreamMerge, merge_bodies
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.exchange import Exchange
from kvrelay_sidecar.gateway.job import Job
from kvrelay_sidecar.gateway.placement import Assignment
from kvrelay_sidecar.gateway.responder import Responder

_MAX_HELD_BYTES = 4 << 20


class _Stopped(Exception):
    """One prompt has failed, which fails the list. `refusal` is None after an error event."""

    def __init__(self, refusal: Answer | None) -> None:
        self.refusal = refusal


class PromptList:
    """Runs an `Exchange` for each prompt, and merges their output into one response."""

    def __init__(
        self, context: GatewayContext, job: Job, prompts: Sequence[Raw], responder: Responder
    ) -> None:
        self._context = context
        self._job = job
        self._prompts = prompts
        self._responder = responder
        self._slots = asyncio.Semaphore(PROMPTS_AT_ONCE)
        self._merge = StreamMerge(job.body.integer("n") or 1)
        self._assignments: dict[int, Assignment] = {}
        self._unaccepted = set(range(len(prompts)))
        """The prompts whose engines have yet to begin a stream."""
        self._held = bytearray()
        """Merged events that wait until the response's status is known."""
        self._streaming = False

    async def run(self) -> Answer | None:
        """Return the merged answer, or None once the merged stream has gone to the client."""
        tasks = [asyncio.create_task(self._serve(index)) for index in range(len(self._prompts))]
        try:
            answers = [answer for answer in await asyncio.gather(*tasks) if answer]
        except _Stopped as stopped:
            if stopped.refusal and not self._streaming:
                return stopped.refusal
            if stopped.refusal:
                self._held += events.raw_event(stopped.refusal.body)
            self._merge.failed = True
            answers = []
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if answers:
            return replace(answers[0], body=merge_bodies([answer.body for answer in answers]))
        await self._responder.send(bytes(self._held) + self._merge.ending())
        return None

    def assigned(self, index: int, assignment: Assignment) -> None:
        self._responder.assigned(assignment)
        if not self._streaming:
            # The response's headers describe one prompt: the first that has a transfer.
            self._assignments[index] = assignment
            first = min(self._assignments, key=lambda i: (not self._assignments[i].transfer_id, i))
            self._responder.assignment = self._assignments[first]

    def accepted(self, index: int, headers: CIMultiDict[str]) -> None:
        self._unaccepted.discard(index)
        self._responder.accepted(headers)

    async def send(self, index: int, arrived: bytes, on_stall: Callable[[], None]) -> None:
        self._held += self._merge.add(index, arrived)
        if self._merge.failed:
            raise _Stopped(None)
        # One bad prompt makes the whole list a 400, so hold events until all are accepted.
        # Blocking here instead could deadlock: a prompt may be queued behind this one.
        self._streaming |= not self._unaccepted or len(self._held) > _MAX_HELD_BYTES
        if self._streaming and self._held:
            ready, self._held = bytes(self._held), bytearray()
            await self._responder.send(ready, on_stall)

    async def _serve(self, index: int) -> Answer | None:
        async with self._slots:
            body = self._job.body.edited(prompt=self._prompts[index])
            job = replace(self._job, body=body, committed=index > 0)
            answer = await Exchange(self._context, job, _PromptWriter(self, index)).run()
        if answer and answer.status != 200:
            raise _Stopped(answer)
        return answer


@dataclass(frozen=True, slots=True)
class _PromptWriter:
    """The `ResponseWriter` of the prompt at `index` in the list."""

    whole: PromptList
    index: int

    def assigned(self, assignment: Assignment) -> None:
        self.whole.assigned(self.index, assignment)

    def accepted(self, headers: CIMultiDict[str]) -> None:
        self.whole.accepted(self.index, headers)

    async def send(self, events: bytes, on_stall: Callable[[], None]) -> None:
        await self.whole.send(self.index, events, on_stall)
