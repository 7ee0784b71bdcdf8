"""Records and replays what the engine generates, between it and the API server's parsers.

vLLM has no hook there. But each of its request handlers reaches the engine through an attribute,
`engine_client`, so the handlers are given a client of ours, which passes on to the real one.
"""

import copy
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve import create_error_response
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.exceptions import EngineDeadError

from kvrelay_connector.adapter.steps import Output, Step, decode_steps
from kvrelay_core.replay import EARLIER_OUTPUT, PARAM, MarkKind, Replay, mark

_HANDLERS = (
    "openai_serving_completion",
    "openai_serving_chat",
    "openai_serving_responses",
    "anthropic_serving_messages",
)
_DEPEND_ON_OUTPUT = (
    "presence_penalty",
    "frequency_penalty",
    "bad_words",
    "repetition_detection",
    "watermarking",
)
"""With these, the next token depends on which of the tokens before it are output."""


class Marks:
    """The marks of one HTTP request."""

    def __init__(self) -> None:
        self.unsent: list[bytes] = []
        self.generations = 0

    def add(self, kind: MarkKind, value: str) -> None:
        self.unsent.append(mark(kind, value))

    def take(self) -> bytes:
        unsent, self.unsent = self.unsent, []
        return b"".join(unsent)


PENDING_MARKS = ContextVar[Marks]("kvrelay_marks")


def record_streams_of(state: object) -> None:
    """`state` is that of vLLM's application. A pooling model has none of these handlers."""
    for handler in filter(None, (getattr(state, name, None) for name in _HANDLERS)):
        handler.engine_client = _RecordingClient(handler.engine_client)


class _RecordingClient:
    """Stands for vLLM's `EngineClient`, and differs from it only in `generate`."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(
        self, prompt: Any, sampling_params: SamplingParams, request_id: str, **options: Any
    ) -> AsyncIterator[RequestOutput]:
        def run(prompt: Any, params: SamplingParams) -> AsyncGenerator[RequestOutput, None]:
            return self._engine.generate(prompt, params, request_id, **options)

        params = sampling_params
        replay = Replay.from_params((params.extra_args or {}).get("kv_transfer_params"))
        parses = bool(self._engine.vllm_config.structured_outputs_config.reasoning_parser)
        if replay is None or (replay.only_if_parsed and not parses):
            return run(prompt, params)
        steps = decode_steps(replay.steps)
        earlier = [token for step in steps for token in step.token_ids]
        if params.output_kind is not RequestOutputKind.DELTA:  # This is a source's leg.
            return run(_extended(prompt, earlier), _for_engine(params, 0))

        marks = PENDING_MARKS.get()
        marks.generations += 1
        if obstacle := _obstacle(prompt, params, marks.generations):
            marks.add("cannot", obstacle)
            return _marking_errors(run(prompt, params), marks)
        if not steps:
            return _marking_errors(_recorded(run(prompt, params), marks), marks)

        output = Output(self._engine.renderer.tokenizer, request_id, prompt, params, steps)
        rest = _for_engine(params, len(earlier))
        rest.stop, rest.min_tokens = [], max(params.min_tokens - len(earlier), 0)
        rest.max_tokens = params.max_tokens and params.max_tokens - len(earlier)
        later = output.continued(run(_extended(prompt, earlier), rest))
        return _marking_errors(_replayed(output.replayed, _recorded(later, marks)), marks)


def _obstacle(prompt: Any, params: SamplingParams, generations: int) -> str:
    """Why another engine could not go on from this one's tokens, or "" if it could."""
    found = {
        "several prompts, or tools that the engine runs itself": generations > 1,
        "prompt embeddings, or an encoder": prompt["type"] not in ("token", "multimodal"),
        "n": params.n > 1,
        "seed": params.seed is not None,
        "prompt_logprobs": params.prompt_logprobs is not None,
        "vllm_xargs": bool((params.extra_args or {}).keys() - {"kv_transfer_params"}),
        **{name: getattr(params, name) for name in _DEPEND_ON_OUTPUT},
    }
    return next((name for name, present in found.items() if present), "")


def _extended(prompt: Any, tokens: list[int]) -> Any:
    return (
        {**prompt, "prompt_token_ids": [*prompt["prompt_token_ids"], *tokens]} if tokens else prompt
    )


def _for_engine(params: SamplingParams, earlier_tokens: int) -> SamplingParams:
    """A copy that has the number of replayed tokens in place of the steps, which may be long."""
    params, extra = copy.copy(params), params.extra_args or {}
    transfer = {name: value for name, value in extra["kv_transfer_params"].items() if name != PARAM}
    params.extra_args = extra | {"kv_transfer_params": transfer | {EARLIER_OUTPUT: earlier_tokens}}
    return params


async def _recorded(
    outputs: AsyncGenerator[RequestOutput, None], marks: Marks
) -> AsyncGenerator[RequestOutput, None]:
    first = True
    async with aclosing(outputs):
        async for output in outputs:
            step = Step.of(output, first=first)
            if step.finish_reason == "abort":
                # An engine that shuts down ends its requests so. Most routes would hide that.
                raise EngineDeadError
            if step.finish_reason != "error":
                marks.add("last" if step.finish_reason else "step", step.encode())
            first = False
            yield output


async def _replayed(
    earlier: list[RequestOutput], later: AsyncGenerator[RequestOutput, None]
) -> AsyncGenerator[RequestOutput, None]:
    async with aclosing(later):
        # The engine's first token comes first. Until then, the gateway can still try another.
        first = None if earlier[-1].finished else await anext(later)
        for each in earlier:
            yield each
        if first:
            yield first
            async for each in later:
                yield each


async def _marking_errors(
    outputs: AsyncGenerator[RequestOutput, None], marks: Marks
) -> AsyncGenerator[RequestOutput, None]:
    """On /v1/messages and /v1/responses, any error would look like the engine's death."""
    try:
        async with aclosing(outputs):
            async for output in outputs:
                yield output
    except Exception as error:
        if not isinstance(error, EngineDeadError):
            marks.add("error", str(create_error_response(error).error.code))
        raise
