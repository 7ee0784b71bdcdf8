"""Puts one link to the test.

A checksum shows that the bytes which left one end arrived at the other. It cannot show that they
were the right bytes, or that they were put where the model looks for them. Only the model's answer
shows that. But no two runs round alike, so the test has to know how much difference is harmless,
and it measures that on the engines themselves. Each prompt runs three times:

    on the prefill engine alone   with its last token generated, as a decode engine would take it
    on the decode engine alone    in one piece
    over the link

The first two differ in all that a transfer rightly changes: which engine computes the KV, and the
shape of the step that takes the last token. Their distance is the noise. The third run must lie
within a few times that of one of them.

A test that would pass whatever the cache held proves nothing. So the decode engine also answers a
prompt whose context is scrambled, and that answer has to lie outside the tolerance.
"""

import random
from dataclasses import dataclass, field
from enum import StrEnum

from kvrelay.client import Client
from kvrelay.v1.admin_pb2 import Transfer
from kvrelay.v1.types_pb2 import Engine
from kvrelay_cli.check.answers import Answer, distance, request_json
from kvrelay_cli.check.links import Link
from kvrelay_cli.check.prompts import OUTPUT_TOKENS, prompt_lengths, prompt_text
from kvrelay_cli.check.trials import Inconclusive, Unsound, run_alone, run_over
from kvrelay_controlplane.fleet.speeds import wire_ms

NOISE_FACTOR = 3.0
FLOAT32_TOLERANCE, HALF_TOLERANCE, FP8_TOLERANCE = 0.002, 0.1, 0.15
"""The least tolerance, in nats, for each precision of the KV cache."""


class Verdict(StrEnum):
    """What the check has found of one link. `docs/check.md` defines each."""

    SOUND = "sound"
    UNSOUND = "unsound"
    INCONCLUSIVE = "inconclusive"


@dataclass(slots=True)
class Finding:
    """What became of one link. A figure is None if the test ended before it was measured."""

    verdict: Verdict = Verdict.SOUND
    detail: str = ""
    distance: float | None = None
    """The largest distance from an answer over the link to the nearer single-engine answer."""
    noise: float | None = None
    """The largest distance between the two engines' own answers to one prompt."""
    tolerance: float | None = None
    scrambled_distance: float | None = None
    """How far a scrambled context moves the answer. It must exceed `tolerance`."""
    bytes_per_second: float | None = None
    exposed_ms: float | None = None
    prompt_tokens: list[int] = field(default_factory=list)
    transfers: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Reference:
    """One prompt's answers from each engine alone."""

    prefill: Answer
    decode: Answer

    @property
    def prompt(self) -> list[int]:
        return self.prefill.prompt

    def distance_to(self, answer: Answer) -> float:
        return min(distance(self.prefill, answer), distance(self.decode, answer))


def examine(client: Client, link: Link, longest: int) -> Finding:
    finding = Finding()
    try:
        _examine(client, link, longest, finding)
    except Unsound as fault:
        finding.verdict, finding.detail = Verdict.UNSOUND, str(fault)
    except Inconclusive as obstacle:
        finding.verdict, finding.detail = Verdict.INCONCLUSIVE, str(obstacle)
    return finding


def _examine(client: Client, link: Link, longest: int, finding: Finding) -> None:
    references = [_reference(client, link, length) for length in prompt_lengths(link, longest)]
    finding.noise = max(distance(each.prefill, each.decode) for each in references)
    finding.tolerance = max(NOISE_FACTOR * finding.noise, _least_tolerance(link.decode.engine))
    finding.scrambled_distance = _scrambled_distance(client, link, references[0])

    # Checksums slow a transfer, and on a GPU their copies could hide a missing wait. So the
    # longest prompt goes once more as a client's would, and that run gives the link's figures.
    runs = [*((each, True) for each in references), (references[-1], False)]
    for reference, checksum in runs:
        request = request_json(reference.prompt, OUTPUT_TOKENS)
        answer, transfer = run_over(client, link, request, checksum=checksum)
        finding.prompt_tokens.append(len(reference.prompt))
        finding.transfers.append(transfer.id)
        finding.distance = max(finding.distance or 0.0, reference.distance_to(answer))
        if finding.distance > finding.tolerance:
            intact = "its checksums held, but " if checksum else ""
            raise Unsound(
                f"transfer {transfer.id} brought wrong KV: {intact}the answer is "
                f"{finding.distance:.2g} from one engine's, and at most {finding.tolerance:.2g} "
                "is rounding"
            )
    finding.bytes_per_second, finding.exposed_ms = _bandwidth(transfer), transfer.exposed_ms

    if finding.scrambled_distance <= finding.tolerance:
        raise Inconclusive(
            f"wrong KV would have passed too: a scrambled prompt moves the answer by only "
            f"{finding.scrambled_distance:.2g}, and the two engines' own answers differ by "
            f"{finding.noise:.2g}. Have they loaded real weights, and the same ones?"
        )


def _reference(client: Client, link: Link, length: int) -> _Reference:
    """The prefill engine's tokenizer turns the text into the token ids that all other runs use."""
    cut = {"truncate_prompt_tokens": length - 1, "truncation_side": "right"}
    request = request_json(prompt_text(length), OUTPUT_TOKENS + 1, **cut)
    prefill = run_alone(client, link.prefill.id, request).after_first_token()
    decode = run_alone(client, link.decode.id, request_json(prefill.prompt, OUTPUT_TOKENS))
    return _Reference(prefill, decode)


def _scrambled_distance(client: Client, link: Link, reference: _Reference) -> float:
    """How far the answer moves when all of the prompt but its two ends is shuffled.

    The first token may be a special one, and a decode engine computes the last one itself.
    """
    first, *context, last = reference.prompt
    random.Random(0).shuffle(context)
    request = request_json([first, *context, last], OUTPUT_TOKENS)
    return reference.distance_to(run_alone(client, link.decode.id, request))


def _least_tolerance(engine: Engine) -> float:
    """A floor, since the two reference runs can round alike where a third run does not."""
    if not engine.fingerprint.get("kv_cache_dtype", "auto").endswith(("auto", "16", "32")):
        return FP8_TOLERANCE
    is_float32 = engine.fingerprint.get("dtype", "").endswith("float32")
    return FLOAT32_TOLERANCE if is_float32 else HALF_TOLERANCE


def _bandwidth(transfer: Transfer) -> float | None:
    """Bytes per second on the wire, without the waits for layers to be computed."""
    busy_ms = sum(
        wire_ms(chunk.pull_start_ms, chunk.layer_computed_ms, chunk.layer_pulled_ms)
        for attempt in transfer.attempts
        for chunk in attempt.chunks
    )
    return transfer.bytes_pulled / busy_ms * 1000 if busy_ms else None
