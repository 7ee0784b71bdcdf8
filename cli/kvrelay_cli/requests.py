"""`kvrelay requests`."""

from itertools import groupby, islice
from typing import Annotated

import typer

from kvrelay.v1.admin_pb2 import (
    REQUEST_STATE_UNSPECIFIED,
    LegKind,
    Request,
    RequestFilter,
    RequestLeg,
    RequestState,
)
from kvrelay_cli import output
from kvrelay_cli.admin import Control, Json, Limit, ModelFilter, choice_of, connected
from kvrelay_cli.options import DEFAULT_CONTROL, option
from kvrelay_cli.output import milliseconds
from kvrelay_core.names import word, words

app = typer.Typer(help="See where requests ran, and where their time went.", no_args_is_help=True)

StateFilter = Annotated[
    RequestState.ValueType | None,
    option("state", "Only this state.", **choice_of(words(RequestState.DESCRIPTOR))),
]


@app.command("list")
def list_(
    state: StateFilter = None,
    instance: Annotated[str, option("instance", "Only those with a leg on this instance.")] = "",
    model: ModelFilter = "",
    tenant: Annotated[str, option("tenant", "Only this tenant's.")] = "",
    request_id: Annotated[str, option("request-id", "Only those with this id.")] = "",
    limit: Limit = None,
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """List live and recent requests, newest first."""
    state = state or REQUEST_STATE_UNSPECIFIED
    which = RequestFilter(id=request_id, state=state, instance=instance, model=model, tenant=tenant)
    with connected(control) as client:
        requests = list(islice(client.requests(which), limit))
    if json:
        output.print_json(requests)
        return
    headings = ("ID", "STATE", "TENANT", "LEGS", "PROMPT", "QUEUED", "FIRST TOKEN", "TIME")
    output.print_table(headings, map(_row, requests))


@app.command()
def get(
    id: Annotated[str, typer.Argument(help="The response's x-request-id.")],
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """Split a request's time into our queue, and each engine's queue, wire and compute."""
    with connected(control) as client:
        request = client.request(id)
    if json:
        output.print_json(request)
        return
    output.print_fields(
        {
            "request": request.id,
            "state": output.state(RequestState.DESCRIPTOR, request.state),
            "why": request.detail,
            "model": request.model,
            "tenant": request.tenant,
            "gateway": request.gateway,
            "trace": request.trace_id,
            "started": request.start_time.ToDatetime().isoformat(" ", "milliseconds") + " UTC",
            "prompt": f"about {request.prompt_tokens:,} tokens",
            "on one engine": request.local_reason,
            "not striped": request.why_not_striped,
            "failed on": ", ".join(request.failed_instances),
            "our queue": milliseconds(request.queued_ms),
            "first token": _first_token(request),
            "time": milliseconds(request.duration_ms),
        }
    )
    if request.legs:
        print()
        headings = ("LEG", "INSTANCE", "QUEUE", "WIRE", "COMPUTE", "TRANSFER")
        output.print_table(headings, map(_leg_row, request.legs))


def _first_token(request: Request) -> str:
    if not request.first_token_ms:
        return ""
    whole = milliseconds(request.first_token_ms)
    if not (request.legs and request.legs[-1].HasField("times")):
        return whole
    in_engines = sum(sum(_times(leg)) for leg in request.legs)
    rest = max(0.0, request.first_token_ms - request.queued_ms - in_engines)
    return f"{whole}, of which {milliseconds(rest)} for parsing, tokenizing, hops and failovers"


def _times(leg: RequestLeg) -> tuple[float, float, float]:
    return leg.times.queue_ms, leg.times.wire_ms, leg.times.compute_ms


def _leg_row(leg: RequestLeg) -> tuple[output.Cell, ...]:
    times = [milliseconds(ms) if leg.HasField("times") else "-" for ms in _times(leg)]
    return word(LegKind.DESCRIPTOR, leg.kind), leg.instance, *times, leg.transfer_id


def _route(request: Request) -> str:
    """The engines that take turns on stripes are named once, as in `a + b → c`."""
    stages = groupby(request.legs, lambda leg: leg.kind)
    return " → ".join(" + ".join(dict.fromkeys(leg.instance for leg in legs)) for _, legs in stages)


def _row(request: Request) -> tuple[output.Cell, ...]:
    return (
        request.id,
        output.state(RequestState.DESCRIPTOR, request.state),
        request.tenant,
        _route(request),
        request.prompt_tokens,
        milliseconds(request.queued_ms),
        milliseconds(request.first_token_ms) if request.first_token_ms else "-",
        milliseconds(request.duration_ms),
    )
