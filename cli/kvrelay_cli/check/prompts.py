"""The prompts of a check: how long they are, and what they say."""

import random

from kvrelay_cli.check.links import Link

OUTPUT_TOKENS = 8

_WORDS = """
    apple river stone window garden yellow market doctor winter bridge silver forest table music
    horse island letter paper castle summer engine coffee mountain teacher candle ocean button
    village orange pencil shadow basket thunder kitchen soldier mirror desert ticket flower hammer
    """.split()  # noqa: SIM905


def prompt_text(tokens: int) -> str:
    """A text of at least this many tokens, the same on every run.

    A trained model continues prose from its last few words, and so would hardly notice wrong KV
    further back. Here a few words recur in random order, so its best guess at the next one comes
    from what followed the last word each time before, all through the prompt.
    """
    return " ".join(random.Random(tokens).choices(_WORDS, k=tokens + 8))


def prompt_lengths(link: Link, longest: int) -> list[int]:
    """Up to three lengths, in rising order, that end in different places of a block.

    A decode engine computes a block or less by itself, so the shortest has just over two blocks.
    The longest also outgrows any attention window, as far as the engines' limits allow.
    """
    engines = link.prefill.engine, link.decode.engine
    block = max(engine.topology.block_size for engine in engines)
    windows = [page.window for engine in engines for page in engine.topology.formats]
    shortest = 2 * block + 2
    longest = max(longest, shortest + block // 2, max(windows, default=0) + block)
    for end in (link.prefill, link.decode):
        if end.max_model_len:
            longest = min(longest, max(end.max_model_len - OUTPUT_TOKENS, 2))
    whole_blocks = max(longest // 3 // block, 3) * block
    return sorted({min(length, longest) for length in (shortest, whole_blocks, longest)})
