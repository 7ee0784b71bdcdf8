"""`kvrelay check`: its options, its report and its exit code."""

import json as jsonlib
import sys
from dataclasses import asdict
from typing import Annotated, Any

import grpc
from rich.filesize import decimal

from kvrelay.client import Client
from kvrelay.v1.admin_pb2 import InstanceFilter
from kvrelay_cli import output
from kvrelay_cli.admin import Control, Exit, Json, ModelFilter, connected, fail
from kvrelay_cli.check.links import Link, Selection, select_links
from kvrelay_cli.check.verdict import Finding, Verdict, examine
from kvrelay_cli.options import DEFAULT_CONTROL, option

Source = Annotated[str, option("from", "Only links from this instance.", "ID")]
Sink = Annotated[str, option("to", "Only links to this instance.", "ID")]
EveryPair = Annotated[bool, option("all-pairs", "Every pair, and not one of each kind.")]
Tokens = Annotated[
    int, option("prompt-tokens", "The length of the longest prompt.", "N", min=1, max=262_144)
]

_HEADINGS = ("LINK", "MODEL", "PATH", "PAIRS", "VERDICT", "DISTANCE", "TOLERANCE")
_Result = tuple[Link, Finding]


def check(
    source: Source = "",
    sink: Sink = "",
    every_pair: EveryPair = False,
    model: ModelFilter = "",
    tokens: Tokens = 2000,
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """Send prompts over each kind of link, and compare the answers with one engine's."""
    if source and source == sink:
        fail(Exit.INVALID, "--from and --to name the same instance, and a link needs two")
    with connected(control) as client:
        for name in filter(None, (source, sink)):
            client.instance(name)  # This ends the command if there is none.
        instances = client.instances(InstanceFilter(model=model))
        chosen = select_links(instances, source, sink, every_pair=every_pair)
        results = [(link, _examine(client, link, tokens)) for link in chosen.links]
    code, complaint = _conclude(chosen, results, model)
    if json:
        print(jsonlib.dumps(_as_json(chosen, results, sound=not code), indent=2))
    else:
        _print_report(chosen, results)
    if code:
        fail(code, complaint)


def _examine(client: Client, link: Link, tokens: int) -> Finding:
    if sys.stderr.isatty():
        print(f"Checking {output.printable(str(link))} ...", file=sys.stderr)
    try:
        return examine(client, link, tokens)
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            fail(Exit.ERROR, "the control plane is too old to run a check: upgrade it")
        raise


def _conclude(chosen: Selection, results: list[_Result], model: str) -> tuple[Exit | None, str]:
    """The exit code and its message. The code is None if the check has passed."""

    def links_that_are(verdict: Verdict) -> str:
        return ", ".join(str(link) for link, finding in results if finding.verdict is verdict)

    if unsound := links_that_are(Verdict.UNSOUND):
        return Exit.UNSOUND, f"unsound: {unsound}"
    if inconclusive := links_that_are(Verdict.INCONCLUSIVE):
        return Exit.WRONG_STATE, f"inconclusive: {inconclusive}"
    if unpaired := ", ".join(each.instance for each in chosen.omissions if each.is_fault):
        return Exit.WRONG_STATE, f"no partner fits {unpaired}"
    if not results:
        what = model or "one model"
        why = f"that takes a ready prefill and a ready decode instance of {what}"
        return Exit.WRONG_STATE, f"there is no link to check: {why}"
    return None, ""


def _as_json(chosen: Selection, results: list[_Result], *, sound: bool) -> dict[str, Any]:
    links = [
        {
            "prefill": link.prefill.id,
            "decode": link.decode.id,
            "model": link.decode.model,
            "transport": link.transport,
            "same_host": link.same_host,
            "pairs": link.pairs,
            **asdict(finding),
        }
        for link, finding in results
    ]
    unchecked = [{"instance": each.instance, "reason": each.reason} for each in chosen.omissions]
    return {"sound": sound, "links": links, "unchecked": unchecked}


def _print_report(chosen: Selection, results: list[_Result]) -> None:
    if results:
        output.print_table((*_HEADINGS, "BANDWIDTH", "EXPOSED"), (_row(*each) for each in results))
    notes = [f"{link} is {f.verdict}: {f.detail}" for link, f in results if f.detail]
    notes += [f"{each.instance} was not checked: {each.reason}" for each in chosen.omissions]
    if results and notes:
        print()
    for note in notes:
        output.print_line(note)


def _row(link: Link, finding: Finding) -> tuple[output.Cell, ...]:
    speed, exposed = finding.bytes_per_second, finding.exposed_ms
    return (
        str(link),
        link.decode.model,
        f"{link.transport}, {'one host' if link.same_host else 'across hosts'}",
        link.pairs,
        output.styled(finding.verdict),
        *("" if nats is None else f"{nats:.2g}" for nats in (finding.distance, finding.tolerance)),
        "" if speed is None else f"{decimal(round(speed))}/s",
        "" if exposed is None else output.milliseconds(exposed),
    )
