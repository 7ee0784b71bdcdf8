"""Turns a trace's sessions into an hour of prompts, and says which tokens those have in common.

An *extent* is a run of whole blocks that every prompt has either all of or none of. Caches hold
extents, which is far cheaper to simulate than blocks.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from benchmarks.agent_trace import BLOCK, LONGEST_PAUSE
from kvrelay_sidecar.api.prefixes import piece_ends

SECONDS = 3600
CONTEXT = 262_144
"""A session ends before its first turn that is longer than this."""
_LONGEST_EXTENT = 2048
_END = attrgetter("end")


class Extent(int):
    """Its number stands for both vLLM's hash of a block and the block's id."""

    def __new__(cls, number, end, size):
        extent = super().__new__(cls, number)
        extent.end, extent.size = end, size
        return extent


@dataclass(eq=False)
class Prompt:
    tokens: int
    output: int
    extents: list
    """Those of the prompt, and then those of its answer."""
    time: float = 0.0
    lane: int = 0
    """Each lane runs one session after another."""
    parent: "Prompt | None" = None
    """The turn that must have been answered first."""
    repeats_answer: bool = False

    def up_to(self, tokens):
        """The extents that lie wholly within so many tokens."""
        return self.extents[: bisect_right(self.extents, tokens, key=_END)]

    @cached_property
    def keys(self):
        """The prefix keys that a gateway would make, in order, each with the extent it ends in."""
        keys = []
        for end in piece_ends(self.tokens):
            extent = self.extents[bisect_left(self.extents, end, key=_END)]
            keys.append((end, hash((extent, end)) % 2**63, extent))
        return keys

    @property
    def answer_key(self):
        """The key of a chat's answer, in the same form."""
        last = self.extents[-1]
        return last.end, hash((last, -1)) % 2**63, last


@dataclass
class Traffic:
    lanes: int
    prompts: list = field(default_factory=list)
    working_set: float = 0.0
    """The tokens in the latest prompts and answers of all live sessions, averaged over time. The
    system prompt that they share counts once."""


def with_working_set(tokens, sessions, first=0, seconds=SECONDS):
    """Traffic with as many sessions at once as make a working set of about so many tokens."""
    trial = 32
    lanes = round(trial * tokens / schedule(sessions, trial, first, seconds).working_set)
    return schedule(sessions, max(1, lanes), first, seconds)


def schedule(sessions, lanes, first=0, seconds=SECONDS):
    """Whenever a lane is free it takes the trace's next session, beginning with the `first`.

    Lanes start evenly over one longest pause. If the trace runs out, its sessions come again with
    other content.
    """
    sessions = [list(itertools.takewhile(_fits, turns)) for turns in sessions]
    if not any(sessions):
        raise ValueError(f"no session of the trace begins with at most {CONTEXT:,} tokens")
    waiting = filter(None, itertools.cycle([*sessions[first:], *sessions[:first]]))
    numbers, traffic = itertools.count(), Traffic(lanes)
    # Sessions share their system prompts, in whole extents.
    longest = max(turns[0].system for turns in sessions if turns)
    system = _extents(0, [_whole(longest, _LONGEST_EXTENT)], numbers)
    free = [lane * LONGEST_PAUSE / lanes for lane in range(lanes)]
    while (time := min(free)) < seconds:
        lane, turns = free.index(time), next(waiting)
        common = _whole(min(turns[0].system, turns[0].prompt), _LONGEST_EXTENT)
        prompts = _prompts(turns, system[: common // _LONGEST_EXTENT], numbers)
        pauses = [later.time - turn.time for turn, later in itertools.pairwise(turns)]
        for prompt, pause in zip(prompts, [*pauses, 10], strict=True):
            if time < seconds:
                prompt.time, prompt.lane = time, lane
                traffic.prompts.append(prompt)
                pause = min(max(pause, 0), LONGEST_PAUSE)
                own = max(0, prompt.tokens + prompt.output - common)
                traffic.working_set += own * min(pause, seconds - time) / seconds
                time += pause
        free[lane] = time
    traffic.working_set += longest
    return traffic


def _fits(turn):
    return turn.prompt + turn.output <= CONTEXT


def _whole(tokens, unit=BLOCK):
    return tokens // unit * unit


def _prompts(turns, system, numbers):
    """Each turn adds extents of its own, which are cut wherever a later turn parts from them."""
    starts, cuts = {}, defaultdict(set)
    for turn in turns:
        start = starts[turn] = _whole(turn.known) if starts else len(system) * _LONGEST_EXTENT
        cuts[turn] |= {_whole(turn.prompt), _whole(turn.prompt + turn.output)}
        owner = turn.parent
        while owner and starts[owner] >= start:
            owner = owner.parent
        cuts[owner].add(start)
    prompts = {}
    for turn in turns:
        parent, start = prompts.get(turn.parent), starts[turn]
        shared = parent.up_to(start) if parent else system[: start // _LONGEST_EXTENT]
        own = _extents(shared[-1].end if shared else 0, cuts[turn], numbers)
        prompt = prompts[turn] = Prompt(turn.prompt, turn.output, [*shared, *own], parent=parent)
        prompt.repeats_answer = turn.repeats_answer
    return prompts.values()


def _extents(start, cuts, numbers):
    ends = {*cuts, *range(start, max(cuts, default=0), _LONGEST_EXTENT), start}
    pairs = itertools.pairwise(sorted(end for end in ends if end >= start))
    return [Extent(next(numbers), end, end - begin) for begin, end in pairs]
