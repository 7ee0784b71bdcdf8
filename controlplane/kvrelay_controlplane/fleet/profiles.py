"""Which engines can read each other's KV cache.

An engine's *profile* is all that decides this: its fingerprint, topology, block sizes and
transports. A fleet has many instances and few profiles, so profiles are what is compared.
"""

from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary, WeakValueDictionary

from kvrelay.v1.types_pb2 import FEATURE_LOANS, FEATURE_PACING, FEATURE_TAILS, Engine
from kvrelay_core.topology import mismatch


@dataclass(frozen=True, slots=True)
class Fit:
    """The transport with which a sink would read a source's blocks, or else why it cannot."""

    transport: str = ""
    obstacle: str = ""


def _fit(source: Engine, sink: Engine) -> Fit:
    """The transport is the sink's favourite among those that both engines have."""
    if obstacle := mismatch(source, sink):
        return Fit(obstacle=obstacle)
    for transport in sink.transports:
        if transport in source.transports:
            return Fit(transport)
    ours, theirs = (", ".join(engine.transports) or "none" for engine in (source, sink))
    return Fit(obstacle=f"no common transport: {ours} for prefill, {theirs} for decode")


@dataclass(eq=False)
class EngineProfile:
    """Engines with equal profiles share one of these objects, so `is` compares them."""

    engine: Engine
    """An engine's description, without the fields that differ from one instance to the next."""
    _fits: "WeakKeyDictionary[EngineProfile, Fit]" = field(default_factory=WeakKeyDictionary)

    @cached_property
    def takes_loans(self) -> bool:
        return FEATURE_LOANS in self.engine.features

    @cached_property
    def paces(self) -> bool:
        return FEATURE_PACING in self.engine.features

    @cached_property
    def takes_tails(self) -> bool:
        return FEATURE_TAILS in self.engine.features

    def feeding(self, sink: "EngineProfile") -> Fit:
        """How an engine of this profile fits, as the source, with one of `sink`'s."""
        if (known := self._fits.get(sink)) is None:
            known = self._fits[sink] = _fit(self.engine, sink.engine)
        return known


class EngineProfiles:
    """Interns profiles. One is kept for as long as some instance refers to it."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[bytes, EngineProfile] = WeakValueDictionary()

    def of(self, engine: Engine) -> EngineProfile:
        shared = Engine(
            fingerprint=engine.fingerprint,
            block_size=engine.block_size,
            groups=engine.groups,
            transports=engine.transports,
            topology=engine.topology,
            features=engine.features,
        )
        return self._known.setdefault(
            shared.SerializeToString(deterministic=True), EngineProfile(shared)
        )
