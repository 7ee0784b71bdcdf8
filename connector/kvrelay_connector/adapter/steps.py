"""The steps of a recorded stream, and the output that another engine makes of them."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any, Self, cast

import msgspec
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer


class Step(msgspec.Struct, array_like=True, omit_defaults=True):
    """What the API server's parsers took from the engine at once.

    Engines of different releases read each other's steps, so new fields go at the end.
    """

    token_ids: list[int]
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    logprobs: list[dict[int, Logprob] | None] | None = None
    cached_tokens: int | None = None
    """Only the first step has this count and the next, which go into the response's usage."""
    cache_creation_tokens: int | None = None

    @classmethod
    def of(cls, output: RequestOutput, *, first: bool) -> Self:
        (choice,) = output.outputs
        logprobs = None if choice.logprobs is None else list(choice.logprobs)
        step = cls(list(choice.token_ids), choice.finish_reason, choice.stop_reason, logprobs)
        if first:
            step.cached_tokens = output.num_cached_tokens
            step.cache_creation_tokens = output.num_cache_creation_tokens
        return step

    def encode(self) -> str:
        return base64.b64encode(msgspec.msgpack.encode(self)).decode()


def decode_steps(encoded: str) -> list[Step]:
    return [msgspec.msgpack.decode(base64.b64decode(step), type=Step) for step in encoded.split()]


class Output:
    """One request's whole output, as an engine that had never been lost would have given it.

    The new engine takes the earlier output for a part of its prompt. It would miss a stop string or
    a character that began before the break. So the text is made here, by vLLM's own detokenizer.
    """

    def __init__(
        self,
        tokenizer: Any,
        request_id: str,
        prompt: Any,
        params: SamplingParams,
        steps: list[Step],
    ) -> None:
        self._request_id = request_id
        self._prompt = prompt
        self._first = steps[0]
        request = SimpleNamespace(
            request_id=request_id,
            sampling_params=params,
            prompt_token_ids=prompt["prompt_token_ids"],
            prompt_embeds=None,
        )
        self._detokenizer = IncrementalDetokenizer.from_new_request(
            tokenizer if params.detokenize else None, cast(Any, request)
        )
        self.replayed = [self._take(step) for step in steps]

    async def continued(
        self, outputs: AsyncGenerator[RequestOutput, None]
    ) -> AsyncGenerator[RequestOutput, None]:
        """`outputs` are the new engine's, which must have been given no stop strings."""
        async with aclosing(outputs):
            async for new in outputs:
                output = self._take(Step.of(new, first=False))
                output.metrics, output.lora_request = new.metrics, new.lora_request
                yield output
                if output.finished:
                    return

    def _take(self, step: Step) -> RequestOutput:
        detokenizer = self._detokenizer
        finish_reason, stop_reason = step.finish_reason, step.stop_reason
        by_token = finish_reason == "stop" and not isinstance(stop_reason, str)
        before = detokenizer.num_output_tokens()
        if stop_string := detokenizer.update(step.token_ids, by_token):
            finish_reason, stop_reason = "stop", stop_string
        kept = detokenizer.num_output_tokens() - before
        choice = CompletionOutput(
            index=0,
            text=detokenizer.get_next_output_text(finish_reason is not None, delta=True),
            token_ids=step.token_ids[:kept],
            cumulative_logprob=None,
            logprobs=cast(Any, step.logprobs and step.logprobs[:kept]),
            finish_reason=finish_reason,
            stop_reason=stop_reason,
        )
        return RequestOutput(
            request_id=self._request_id,
            prompt=self._prompt.get("prompt"),
            prompt_token_ids=self._prompt["prompt_token_ids"],
            prompt_logprobs=None,
            outputs=[choice],
            finished=finish_reason is not None,
            num_cached_tokens=self._first.cached_tokens,
            num_cache_creation_tokens=self._first.cache_creation_tokens,
        )
