"""Makes the prompts of one exchange: the client's own, and one for each continuation of it."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from kvrelay_core.reasons import LocalReason
from kvrelay_sidecar.api import eligibility
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.calls import Call
from kvrelay_sidecar.api.continuation import Continuation
from kvrelay_sidecar.api.prefixes import KeyedPrompt, key_prompt
from kvrelay_sidecar.api.routes import DETOKENIZE, RESPONSES
from kvrelay_sidecar.api.transcript import Inexact
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.failover import Failover
from kvrelay_sidecar.gateway.job import Job, Prompt
from kvrelay_sidecar.gateway.large_bodies import work_on
from kvrelay_sidecar.gateway.unpaired import ask_any


class _Detokenized(msgspec.Struct):
    prompt: str


class Prompts:
    """Works out each prompt's demand, and the prefix keys that all of them carry."""

    def __init__(
        self, context: GatewayContext, job: Job, continuation: Continuation, failover: Failover
    ) -> None:
        self.keyed: KeyedPrompt | None = None
        """The client's own prompt. A continued stream keeps its keys, for the next turn to find."""
        self._context = context
        self._job = job
        self._continuation = continuation
        self._failover = failover

    async def first(self) -> Prompt:
        return await self._study(self._continuation.first_request(), first=True)

    async def continued(self) -> Prompt:
        """The prompt from which the stream goes on. If this raises, the stream is as it was."""
        return await self._study(await self._continuation.next_request(self._detokenize))

    async def _study(self, body: Body, *, first: bool = False) -> Prompt:
        route, model, directory = self._job.route, self._job.model, self._context.directory
        longest, name = directory.longest_context(model), directory.cache_name(model)
        recording, exchanges_media = self._continuation.recording, directory.exchanges_media(model)
        media = self._continuation.transcript.media

        def study() -> Prompt:
            demand = eligibility.demand(route, body, longest, len(recording.steps), media)
            if first:
                self.keyed = key_prompt(route, body, name, demand)
            prefix = self.keyed.prefix if self.keyed else None
            if prefix and not first:  # The keys still end where they did, in a longer prompt.
                length = max(prefix.prompt_tokens, demand.prompt_tokens)
                prefix = replace(prefix, prompt_tokens=length)
            if demand.has_media and not (exchanges_media or demand.local_reason):
                demand = replace(demand, local_reason=LocalReason.MULTIMODAL)
            return Prompt(body, demand, prefix, is_continued=not first)

        prompt = await work_on(self._job.body.size, study)
        if recording.is_complete:
            reason = LocalReason.REPLAY_ONLY
        elif route is RESPONSES and directory.is_data_parallel(model):
            # On this route vLLM 0.32 picks a rank by itself, whatever the header says.
            reason = prompt.demand.local_reason or LocalReason.DATA_PARALLEL_RESPONSE
        else:
            return prompt
        return replace(prompt, demand=replace(prompt.demand, local_reason=reason))

    async def _detokenize(self, tokens: Sequence[int]) -> str:
        model = self._job.model
        request = msgspec.json.encode({"model": model or None, "tokens": list(tokens)})
        call = Call("POST", DETOKENIZE.path, self._job.headers, request)
        answer = await ask_any(self._context, call, model, self._failover.failed)
        if answer.status != 200:
            raise Inexact(f"a {answer.status} from /detokenize")
        return msgspec.json.decode(answer.body, type=_Detokenized).prompt
