"""Where a request runs: filter the instances, score those left, and pick the best."""

import itertools
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import BlockedPair
from kvrelay_controlplane.context import Context
from kvrelay_controlplane.instance import Instance
from kvrelay_controlplane.ledger import Account, Ledger
from kvrelay_controlplane.links import Link, Links
from kvrelay_controlplane.registry import Registry
from kvrelay_controlplane.request import Request


class Job(Enum):
    PREFILL = types.ROLE_PREFILL
    DECODE = types.ROLE_DECODE


@dataclass(frozen=True, slots=True)
class Pair:
    prefill: Instance
    decode: Instance
    choice: str
    """Why these two, for people."""


@dataclass(frozen=True, slots=True)
class OneEngine:
    instance: Instance
    reason: str


class Unplaced(Enum):
    NO_ROOM = auto()
    NO_INSTANCE = auto()


class Scorer(Protocol):
    def __call__(self, request: Request, job: Job, instance: Instance, account: Account) -> float:
        """The cost of giving this job to this instance. The lowest wins."""


def least_loaded(request: Request, job: Job, instance: Instance, account: Account) -> float:
    """Prefill's work grows with the prompts' length, and decode's with their number."""
    return account.blocks if job is Job.PREFILL else len(account.claims)


def doing(job: Job, instances: Iterable[Instance]) -> list[Instance]:
    return [instance for instance in instances if instance.role in (job.value, types.ROLE_BOTH)]


def common_transport(prefill: Instance, decode: Instance) -> str:
    """The reader's favourite among those that both speak."""
    offered = prefill.status.engine.transports
    return next((name for name in decode.status.engine.transports if name in offered), "")


def incompatibility(prefill: Instance, decode: Instance) -> str:
    """Why one's blocks would mean nothing to the other, or "" if they fit."""
    ours, theirs = prefill.status.engine, decode.status.engine
    for name in sorted({*ours.fingerprint, *theirs.fingerprint}):
        left, right = ours.fingerprint.get(name), theirs.fingerprint.get(name)
        if left != right:
            return f"{name} differs: {left} on {prefill.id}, {right} on {decode.id}"
    if not common_transport(prefill, decode):
        return (
            f"no common transport: {', '.join(ours.transports) or 'none'} on {prefill.id}, "
            f"{', '.join(theirs.transports) or 'none'} on {decode.id}"
        )
    return ""


class Pairer:
    def __init__(
        self, context: Context, registry: Registry, ledger: Ledger, links: Links, score: Scorer
    ) -> None:
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._links = links
        self._score = score
        self._turns = itertools.count(1)
        self._last_turn: dict[Job, dict[str, int]] = {job: {} for job in Job}

    def place(self, request: Request) -> Pair | OneEngine | Unplaced:
        ready = self._ready(request)
        if not ready:
            return Unplaced.NO_INSTANCE
        prefills, decodes = doing(Job.PREFILL, ready), doing(Job.DECODE, ready)
        reason = request.local_reason
        if not reason and request.prompt_tokens < self._context.policy.min_remote_tokens:
            reason = "short_prompt"
        reason = reason or self._obstacle(prefills, decodes)
        if not reason:
            prefills = self._rank(request, Job.PREFILL, prefills)
            decodes = self._rank(request, Job.DECODE, decodes)
            return self._pick(prefills, decodes) or Unplaced.NO_ROOM
        # Every engine can answer, so a prefill instance does when nothing else is left.
        for instance in self._rank(request, Job.DECODE, decodes or ready):
            return OneEngine(instance, reason)
        return Unplaced.NO_ROOM

    def replace(
        self, request: Request, job: Job, partner: str, tried: Container[str]
    ) -> Pair | None:
        """Find another instance for one end of a transfer, while `partner` keeps the other."""
        kept = self._registry.get(partner)
        untried = [instance for instance in self._ready(request) if instance.id not in tried]
        ranked = self._rank(request, job, doing(job, untried))
        if kept is None:
            return None
        return self._pick(ranked, [kept]) if job is Job.PREFILL else self._pick([kept], ranked)

    def note_turn(self, job: Job, instance_id: str) -> None:
        """Send an instance to the back among its equals, so that ties go round."""
        self._last_turn[job][instance_id] = next(self._turns)

    def forget(self, instance_id: str) -> None:
        for turns in self._last_turn.values():
            turns.pop(instance_id, None)

    def blocked(self) -> Iterator[BlockedPair]:
        for link, why in self._links.down().items():
            yield BlockedPair(prefill=link.prefill, decode=link.decode, detail=why)
        # A cluster has many instances but few kinds, so compare the kinds first.
        kinds: dict[str, list[Instance]] = {}
        for instance in self._registry:
            if engine := instance.engine:
                kind = (instance.model, sorted(engine.fingerprint.items()), [*engine.transports])
                kinds.setdefault(repr(kind), []).append(instance)
        for ours, theirs in itertools.product(kinds.values(), repeat=2):
            if ours[0].model == theirs[0].model and incompatibility(ours[0], theirs[0]):
                for p, d in itertools.product(doing(Job.PREFILL, ours), doing(Job.DECODE, theirs)):
                    if p is not d:
                        yield BlockedPair(prefill=p.id, decode=d.id, detail=incompatibility(p, d))

    def _ready(self, request: Request) -> list[Instance]:
        return [
            instance
            for instance in self._registry.serving(request.model)
            if instance.state == types.INSTANCE_STATE_READY and instance.id not in request.avoid
        ]

    def _obstacle(self, prefills: list[Instance], decodes: list[Instance]) -> str:
        """Why no pair could be made even if every pool were empty, or "" if one could."""
        reason = "no_prefill" if decodes else "no_decode"
        for prefill, decode in itertools.product(prefills, decodes):
            if prefill is decode:
                continue
            if incompatibility(prefill, decode):
                reason = "incompatible" if reason == "no_prefill" else reason
            elif self._links.is_usable(Link(prefill.id, decode.id)):
                return ""
            else:
                reason = "link_down"
        return reason

    def _rank(self, request: Request, job: Job, instances: list[Instance]) -> list[Instance]:
        """Those with room for the prompt, best first."""

        def cost(instance: Instance) -> tuple[float, int]:
            score = self._score(request, job, instance, self._ledger[instance.id])
            return score, self._last_turn[job].get(instance.id, 0)

        roomy = (i for i in instances if self._ledger[i.id].has_room(request.prompt_tokens))
        return sorted(roomy, key=cost)

    def _pick(self, prefills: list[Instance], decodes: list[Instance]) -> Pair | None:
        for decode in decodes:
            # Rotation alone may never come round to a given pair, so a due probe goes first.
            probes = [p for p in prefills if self._links.wants_probe(Link(p.id, decode.id))]
            for prefill in probes + prefills:
                usable = prefill is not decode and self._links.is_usable(
                    Link(prefill.id, decode.id)
                )
                if usable and not incompatibility(prefill, decode):
                    why = "a probe of their link" if prefill in probes else "least loaded"
                    ends = self._describe(prefill, prefills), self._describe(decode, decodes)
                    return Pair(prefill, decode, f"{why}: {' and '.join(ends)}")
        return None

    def _describe(self, instance: Instance, candidates: list[Instance]) -> str:
        account = self._ledger[instance.id]
        load = f"requests {len(account.claims)}, blocks {account.blocks}"
        return f"{instance.id} ({load}, candidates {len(candidates)})"
