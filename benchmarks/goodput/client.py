"""Sends a trial's requests at their times, whatever has become of earlier ones, and times them."""

import asyncio
import random
import time
from itertools import pairwise

import aiohttp
import uvloop

from benchmarks.goodput.cells import Served, p95

MODEL = "smollm"


def send(url, arrivals, words, patience=None):
    """What became of each. A client leaves if it has no first token after `patience` seconds."""
    return uvloop.run(send_all(url, arrivals, words, patience))


async def send_all(url, arrivals, words, patience, headers=None):
    # No prompt is ever sent twice, so none is cached.
    prompts = ["".join(random.choices(words, k=arrival.tokens)) for arrival in arrivals]
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, headers=headers) as session:
        asked = zip(arrivals, prompts, strict=True)
        return await asyncio.gather(*(_ask(session, *each, patience) for each in asked))


async def _ask(session, arrival, prompt, patience):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": arrival.output, "stream": True}
    body |= {"temperature": 0, "ignore_eos": True}
    await asyncio.sleep(arrival.time)
    sent, times, last = time.perf_counter(), [], b""
    try:
        async with (
            asyncio.timeout(patience) as waiting,
            session.post("/v1/completions", json=body) as response,
        ):
            if response.status == 429:
                return Served(arrival.tokens)
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    waiting.reschedule(None)
                    times.append(time.perf_counter())
                    last = line
    except TimeoutError:
        return Served(arrival.tokens)
    assert b'"finish_reason":"length"' in last, last
    gaps = [later - earlier for earlier, later in pairwise(times)]
    return Served(arrival.tokens, times[0] - sent, p95(gaps), sum(gaps) / (len(gaps) or 1))
