"""Sessions of coding agents, from the trace that KVRELAY_BENCH_AGENT_TRACE names, or made up.

A trace has a JSON object on each line, for one turn. A session's lines are in start order.

    session  any name for the session
    t        the seconds since the session's first turn
    think    the seconds since the previous answer ended
    in, out  the tokens of the prompt and of the answer
    parent   the position in the session, from 0, of the turn that shares most of the prompt
    shared   how many tokens that is, in whole blocks of 64. If none, `parent` is null
    system   on a session's first line, the tokens of its tools and system prompt (optional)
"""

import json
import math
import os
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

BLOCK = 64
LONGEST_PAUSE = 300
"""Real pauses reach many hours. Longer ones are cut to this many seconds."""


@dataclass(frozen=True, eq=False)
class Turn:
    time: float
    think: float
    prompt: int
    output: int
    parent: "Turn | None" = None
    shared: int = 0
    system: int = 0

    @property
    def repeats_answer(self):
        """A trace does not say whether a prompt contains its parent's answer. It is taken to, if
        it goes on from the parent's whole prompt and has room for that answer."""
        parent = self.parent
        whole = parent is not None and self.shared > parent.prompt - BLOCK
        return whole and self.prompt > parent.prompt + parent.output

    @property
    def known(self):
        """How many of the prompt's tokens an earlier turn has computed."""
        return self.parent.prompt + self.parent.output if self.repeats_answer else self.shared


def load():
    """The trace's name, and its sessions, each of which is a list of turns."""
    if path := os.environ.get("KVRELAY_BENCH_AGENT_TRACE"):
        return Path(path).name, read(Path(path))
    return "a synthetic trace", synthesize()


def read(path):
    sessions = defaultdict(list)
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            earlier = sessions[row["session"]]
            earlier.append(_turn(row, earlier))
        except KeyError as error:
            raise ValueError(f"{path}, line {number}: the field {error} is missing") from error
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, line {number}: not a turn: {error}") from error
    if not sessions:
        raise ValueError(f"{path} has no turns")
    return list(sessions.values())


def _turn(row, earlier):
    prompt, output, shared = int(row["in"]), max(1, int(row["out"])), int(row["shared"])
    if shared and row["parent"] not in range(len(earlier)):
        raise ValueError("parent is no earlier turn of the session")
    parent = earlier[row["parent"]] if shared else None
    if prompt < 1 or not 0 <= shared <= min(prompt, parent.prompt if parent else 0):
        raise ValueError("in must be positive, and shared must fit this prompt and its parent's")
    think, system = min(float(row["think"]), LONGEST_PAUSE), int(row.get("system", 0))
    return Turn(float(row["t"]), think, prompt, output, parent, shared, system)


def synthesize(sessions=400, seed=0):
    """Sessions with about the sizes and pauses of real ones, whose contexts are compacted when
    they pass 165,000 tokens. A quarter begin in the middle of a conversation."""
    rng = random.Random(seed)

    def around(median, spread, most):
        return min(math.ceil(rng.lognormvariate(math.log(median), spread)), most)

    def session():
        system = rng.randint(11_000, 16_000)
        opening = rng.randint(80_000, 150_000) if rng.random() < 0.25 else around(12_000, 1, 80_000)
        turns = [Turn(0, 0, system + opening, around(220, 1, 8000), system=system)]
        for _ in range(around(41, 1, 400)):
            last = turns[-1]
            think = around(7, 0.7, 60) if rng.random() < 0.7 else around(80, 1.3, LONGEST_PAUSE)
            added = around(300, 1.3, 20_000) if rng.random() < 0.95 else around(14_000, 1, 60_000)
            shared, prompt = last.prompt, last.prompt + last.output + added
            if prompt > 165_000:
                shared, prompt = system, system + rng.randint(10_000, 40_000)
            time, output = last.time + 3 + last.output / 60 + think, around(220, 1, 8000)
            turns.append(Turn(time, think, prompt, output, last, shared // BLOCK * BLOCK))
        return turns

    return [session() for _ in range(sessions)]
