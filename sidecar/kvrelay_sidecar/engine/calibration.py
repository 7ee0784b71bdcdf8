"""Has a new engine compute a few made-up prompts, so that its connector can time its steps.

Without them, the control plane would have to guess the speed of an engine's first requests. Random
token ids are cached nowhere, and these are low enough for any vocabulary.
"""

import asyncio
import logging
import random
import time

from kvrelay_sidecar.api.calls import InstanceLost
from kvrelay_sidecar.api.routes import COMPLETIONS
from kvrelay_sidecar.engine.client import EngineClient

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 20.0
SLOW_SECONDS = 0.25
"""Prompts grow until one takes this long."""
_STREAMS = ((1, 16, 8), (8, 16, 6))
"""For each request that times streams: its prompts, their length, and the tokens of each answer."""
_LENGTHS = (64, 256, 1024, 4096)
_TOKEN_IDS = range(10, 100)


async def calibrate(engine: EngineClient, model: str, dp_rank: int) -> None:
    """A failure is no reason not to serve: the connector also times the steps of real requests."""

    async def run(prompts: int, length: int, output: int) -> bool:
        texts = [random.choices(_TOKEN_IDS, k=length) for _ in range(prompts)]
        body = {"model": model, "prompt": texts, "max_tokens": output}
        body |= {"temperature": 0, "ignore_eos": True}
        return (await engine.post(COMPLETIONS.path, body, dp_rank)).status == 200

    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            for request in _STREAMS:
                await run(*request)
            for length in _LENGTHS:
                began = time.monotonic()
                # The engine refuses a prompt that is longer than its context.
                if not await run(1, length, 2) or time.monotonic() - began > SLOW_SECONDS:
                    return
    except (InstanceLost, TimeoutError) as error:
        log.warning("the engine's steps were not timed: %s", str(error) or "it took too long")
