"""What a request would cost on an instance, in seconds of delay to itself and to others.

Its own delay is its time to first token. Counting that alone would be short-sighted: a request
would leave its cached prefix whenever recomputing it elsewhere was a little quicker than waiting,
and all who come later would pay for that work.
"""

from dataclasses import dataclass

from kvrelay_controlplane.fleet.candidates import PREFILL, Member, Phase
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Account

WORK_WEIGHT = 5.0
"""How many requests a second of prefill delays, its own included. That is 1 / (1 - utilisation)
in a queue with random arrivals, and this is its value for a fleet that is 80% busy."""
STREAM_TOKENS = 64
"""What sharing a decode engine with one more stream costs, in prompt tokens' worth of time."""
PULL_SHARE = 1 / 16
"""What pulling a token costs in bandwidth and in blocks, even if hidden, beside computing it."""
LATE_STREAMS = 2
"""The streams that are taken to arrive on a decode engine, and stall, during a long prefill."""
HANDOFF_SECONDS = 0.005
"""The second leg and the control messages of a transfer."""


@dataclass(slots=True)
class Candidate:
    """One instance's offer to do one part of a request."""

    cost: float
    turn: int
    instance: Instance
    account: Account
    cached: int = 0
    wait: float = 0.0
    """Seconds until it has computed the prompts that it already has."""
    compute: float = 0.0
    speed: float = 0.0


def expected_load(duty: Phase, instance: Instance, account: Account) -> float:
    """The cost of a middling prompt that is cached nowhere, up to a factor. It orders a pool."""
    middling = 1024
    if duty is PREFILL:
        return (account.owed + middling * (WORK_WEIGHT + account.streams)) * instance.pace
    return (account.owed + STREAM_TOKENS * account.streams) * instance.pace


def prefill_bid(member: Member, tokens: int, cached: int, speed: float) -> Candidate:
    """To compute the prompt for a transfer. Any streams that the instance has stall meanwhile."""
    account = member.account
    wait, compute = account.owed / speed, (tokens - cached) / speed
    cost = wait + compute * (WORK_WEIGHT + account.streams)
    return Candidate(cost, member.turn, member.instance, account, cached, wait, compute, speed)


def decode_bid(member: Member, tokens: int, cached: int, speed: float) -> Candidate:
    """To pull the prompt and answer. What does not fit in its free blocks preempts as much."""
    instance, account, missing = member.instance, member.account, tokens - cached
    preempted = max(0, account.blocks_for(missing) - instance.free_blocks) * instance.block_size
    wait = account.owed / speed
    cost = wait + (STREAM_TOKENS * account.streams + PULL_SHARE * missing + preempted) / speed
    return Candidate(cost, member.turn, instance, account, cached, wait, missing / speed, speed)


def alone(decode: Candidate, *, stalls: bool) -> float:
    """The cost if the decode instance computes what it lacks."""
    stalled = decode.account.streams + LATE_STREAMS if stalls else 0
    return decode.cost + decode.compute * (WORK_WEIGHT - PULL_SHARE + stalled)


def exposed(prefill: Candidate, wire: float, *, overlapped: bool) -> float:
    """The part of a transfer that the prompt's computation does not hide."""
    return HANDOFF_SECONDS + (max(0.0, wire - prefill.compute) if overlapped else wire)
