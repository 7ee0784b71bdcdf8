"""What pairing can decide, and how it explains itself."""

from dataclasses import dataclass
from enum import Enum, auto

from kvrelay.v1.admin_pb2 import Forecast
from kvrelay_controlplane.fleet.links import Link
from kvrelay_controlplane.planning.costs import Candidate


@dataclass(slots=True)
class Pair:
    prefill: Candidate
    decode: Candidate
    link: Link
    transport: str
    cost: float
    exposed: float = 0.0
    bandwidth: float = 0.0
    choice: str = ""
    """Why these two, for people."""
    forecast: Forecast | None = None


@dataclass(slots=True)
class OneEngine:
    bid: Candidate
    reason: str


class Unplaced(Enum):
    NO_ROOM = auto()
    NO_INSTANCE = auto()


def explain_cost(pair: Pair, why: str) -> None:
    p, d = pair.prefill, pair.decode
    first_token_ms = 1000 * max(p.wait + p.compute + pair.exposed, d.wait)
    pair.forecast = Forecast(
        first_token_ms=first_token_ms,
        wait_ms=1000 * p.wait,
        prefill_ms=1000 * p.compute,
        exposed_ms=1000 * pair.exposed,
        prefill_tokens_cached=p.cached,
        decode_tokens_cached=d.cached,
        prefill_tokens_per_second=p.speed,
        link_bytes_per_second=pair.bandwidth,
        decode_requests=d.account.streams,
    )
    pair.choice = (
        f"{why}: {p.instance.id} (tokens cached {p.cached}, queued {p.account.owed}) and "
        f"{d.instance.id} (tokens cached {d.cached}, requests {d.account.streams}), "
        f"first token expected in {round(first_token_ms)} ms"
    )


def explain_load(pair: Pair, why: str, prefills: int, decodes: int) -> None:
    def end(bid: Candidate, candidates: int) -> str:
        load = f"requests {len(bid.account.claims)}, blocks {bid.account.blocks}"
        return f"{bid.instance.id} ({load}, candidates {candidates})"

    pair.choice = f"{why}: {end(pair.prefill, prefills)} and {end(pair.decode, decodes)}"
