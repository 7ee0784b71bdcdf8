"""Engines that pair alike. A fleet has many instances and few kinds, so kinds are compared."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary

from kvrelay.v1.types_pb2 import Engine
from kvrelay_core.topology import mismatch


@dataclass(frozen=True, slots=True)
class Fit:
    """Whether one kind can read another's blocks."""

    transport: str = ""
    obstacle: str = ""


def fit(prefill: Engine, decode: Engine) -> Fit:
    """The transport is the reader's favourite among those that both speak."""
    if obstacle := mismatch(prefill, decode):
        return Fit(obstacle=obstacle)
    for transport in decode.transports:
        if transport in prefill.transports:
            return Fit(transport)
    ours, theirs = (", ".join(engine.transports) or "none" for engine in (prefill, decode))
    return Fit(obstacle=f"no common transport: {ours} for prefill, {theirs} for decode")


@dataclass(eq=False)
class EngineProfile:
    engine: Engine
    """Without what differs from one instance to the next."""
    _fits: "WeakKeyDictionary[EngineProfile, Fit]" = field(default_factory=WeakKeyDictionary)

    def feeding(self, decode: "EngineProfile") -> Fit:
        if (known := self._fits.get(decode)) is None:
            known = self._fits[decode] = fit(self.engine, decode.engine)
        return known


class EngineProfiles:
    """A kind lasts as long as some instance has it."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[bytes, EngineProfile] = WeakValueDictionary()

    def of(self, engine: Engine) -> EngineProfile:
        shared = Engine(
            fingerprint=engine.fingerprint,
            block_size=engine.block_size,
            groups=engine.groups,
            transports=engine.transports,
            topology=engine.topology,
        )
        return self._known.setdefault(
            shared.SerializeToString(deterministic=True), EngineProfile(shared)
        )
