"""`kvrelay transfers`."""

import time
from itertools import islice
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal

from kvrelay.v1.admin_pb2 import Attempt, Forecast, Transfer, TransferFilter
from kvrelay.v1.types_pb2 import (
    TRANSFER_STATE_UNSPECIFIED,
    Failure,
    FailureReason,
    TokenCounts,
    TransferState,
)
from kvrelay_cli import output, timeline
from kvrelay_cli.admin import Control, Json, Limit, ModelFilter, choice_of, connected
from kvrelay_cli.options import DEFAULT_CONTROL, option
from kvrelay_cli.output import milliseconds
from kvrelay_core.names import word, words

app = typer.Typer(help="Inspect and cancel KV transfers.", no_args_is_help=True)

StateFilter = Annotated[
    TransferState.ValueType | None,
    option("state", "Only this state.", **choice_of(words(TransferState.DESCRIPTOR))),
]
InstanceFilter = Annotated[str, option("instance", "Only those to or from this instance.")]
RequestFilter = Annotated[str, option("request-id", "Only those of this client's request id.")]


@app.command("list")
def list_(
    state: StateFilter = None,
    instance: InstanceFilter = "",
    model: ModelFilter = "",
    request_id: RequestFilter = "",
    live: Annotated[bool, option("live", "Only those that are not over.")] = False,
    limit: Limit = None,
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """List live and recent transfers, newest first."""
    which = _filter(state, instance, model, request_id)
    which.live = live
    with connected(control) as client:
        transfers = list(islice(client.transfers(which), limit))
    if json:
        output.print_json(transfers)
        return
    headings = ("ID", "STATE", "ROUTE", "PROMPT", "PULLED", "TIME", "EXPOSED", "FAILURE")
    output.print_table(headings, map(_row, transfers))


@app.command()
def get(
    id: Annotated[str, typer.Argument(help="The transfer's id, or the client's request id.")],
    layers: Annotated[bool, option("layers", "Add each layer's times.")] = False,
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """Show where a request's time went, and draw its prefill above its pulls."""
    with connected(control) as client:
        transfer = client.transfer(id)
    if json:
        output.print_json(transfer)
        return
    _print_summary(transfer)
    for attempt in transfer.attempts:
        _print_attempt(attempt)
        if attempt.chunks:
            console = Console()
            exposed_ms = transfer.exposed_ms if attempt.number == len(transfer.attempts) else 0
            stripes = transfer.stripes if attempt.number == 1 else ()
            console.print()
            console.print(
                timeline.draw(attempt, exposed_ms, console.width, stripes), soft_wrap=True
            )
            if layers:
                _print_layers(attempt)


@app.command()
def watch(
    state: StateFilter = None,
    instance: InstanceFilter = "",
    model: ModelFilter = "",
    request_id: RequestFilter = "",
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """Print the live transfers, then each change of state."""
    which = _filter(state, instance, model, request_id)
    with connected(control) as client:
        for change in client.watch_transfers(which):
            if json:
                output.print_json_line(output.as_json(change.transfer))
            else:
                failure = _failure(change.transfer.failure)
                output.print_line(time.strftime("%X"), *_headline(change.transfer), failure)


@app.command()
def cancel(
    id: Annotated[str, typer.Argument(help="The transfer.")],
    control: Control = DEFAULT_CONTROL,
    json: Json = False,
) -> None:
    """End a live transfer and its request."""
    with connected(control) as client:
        transfer = client.cancel(id)
    if json:
        output.print_json(transfer)
    else:
        output.print_line(*_headline(transfer))


def _filter(state: StateFilter, instance: str, model: str, request_id: str) -> TransferFilter:
    state = state or TRANSFER_STATE_UNSPECIFIED
    return TransferFilter(state=state, instance=instance, model=model, request_id=request_id)


def _print_summary(transfer: Transfer) -> None:
    times = f"{milliseconds(transfer.queued_ms)} queued, then {milliseconds(transfer.duration_ms)}"
    if transfer.exposed_ms:
        times += f", of which {milliseconds(transfer.exposed_ms)} exposed"
    if transfer.decode_wait_ms:
        times += f", and {milliseconds(transfer.decode_wait_ms)} waiting for {transfer.decode}"
    output.print_fields(
        {
            "transfer": transfer.id,
            "state": output.state(TransferState.DESCRIPTOR, transfer.state),
            "failure": _failure(transfer.failure),
            "request": transfer.request_id,
            "trace": transfer.trace_id,
            "model": transfer.model,
            "started": transfer.start_time.ToDatetime().isoformat(" ", "milliseconds") + " UTC",
            "tokens": f"{transfer.prompt_tokens:,} in the prompt: {transfer.tokens_cached:,} "
            f"cached, {transfer.tokens_pulled:,} pulled, {transfer.tokens_recomputed:,} recomputed",
            "loan": _loan(transfer),
            "stripe": _stripe(transfer),
            "tail": _tail(transfer),
            "on prefill": _counts(transfer.prefill_tokens),
            "on decode": _counts(transfer.decode_tokens),
            "pulled": decimal(transfer.bytes_pulled),
            "time": times,
        }
    )


def _loan(transfer: Transfer) -> str:
    if transfer.cached_only:
        return f"{transfer.prefill} lends its cache, up to token {transfer.end_token:,}"
    has_loan = transfer.previous_id and not transfer.stripe.index
    return f"the prefill began with the loan {transfer.previous_id}" if has_loan else ""


def _stripe(transfer: Transfer) -> str:
    stripe = transfer.stripe
    after = f", after the transfer {transfer.previous_id}" if stripe.index else ""
    return f"{stripe.index + 1} of {stripe.count}{after}" if stripe.count else ""


def _tail(transfer: Transfer) -> str:
    is_head = not transfer.cached_only and 0 < transfer.end_token < transfer.prompt_tokens
    return f"{transfer.decode} computes from token {transfer.end_token:,}" if is_head else ""


def _counts(counts: TokenCounts) -> str:
    if not counts.ListFields():
        return ""
    waste = f", of which the cluster held {counts.wasted:,}" if counts.wasted else ""
    return (
        f"{counts.found:,} found, {counts.loaded:,} loaded, {counts.pulled:,} pulled, "
        f"{counts.computed:,} computed{waste}"
    )


def _print_attempt(attempt: Attempt) -> None:
    waited = ""
    if attempt.chunks:
        wait_ms = max(0, attempt.chunks[0].compute_start_ms - attempt.start_ms)
        waited = f"{milliseconds(wait_ms)} until the first pulled chunk's prefill began"
    print()
    output.print_fields(
        {
            f"attempt {attempt.number}": f"{_route(attempt)}, at {milliseconds(attempt.start_ms)}",
            "choice": attempt.choice,
            "forecast": _forecast(attempt.forecast) if attempt.HasField("forecast") else "",
            "waited": waited,
            "failure": _failure(attempt.failure),
        }
    )


def _forecast(forecast: Forecast) -> str:
    bandwidth = round(forecast.link_bytes_per_second)
    link = f"at {decimal(bandwidth)}/s" if bandwidth else "on a link not yet measured"
    return (
        f"{milliseconds(forecast.wait_ms)} behind other prompts, "
        f"{milliseconds(forecast.prefill_ms)} of prefill at "
        f"{forecast.prefill_tokens_per_second:,.0f} tokens/s, "
        f"{milliseconds(forecast.exposed_ms)} exposed {link}"
    )


def _print_layers(attempt: Attempt) -> None:
    rows = [
        (f"{chunk.start_token}-{chunk.end_token}", layer, f"{computed:,.1f}", f"{pulled:,.1f}")
        for chunk in attempt.chunks
        for layer, (computed, pulled) in enumerate(
            zip(chunk.layer_computed_ms, chunk.layer_pulled_ms, strict=False)
        )
    ]
    print()
    output.print_table(("TOKENS", "LAYER", "COMPUTED AT (ms)", "PULLED AT (ms)"), rows)


def _row(transfer: Transfer) -> tuple[output.Cell, ...]:
    return (
        *_headline(transfer),
        transfer.prompt_tokens,
        transfer.tokens_pulled,
        milliseconds(transfer.duration_ms),
        milliseconds(transfer.exposed_ms),
        _reason(transfer.failure),
    )


def _headline(transfer: Transfer) -> tuple[output.Cell, ...]:
    route = _route(transfer) + " (loan)" * transfer.cached_only
    route += f" (stripe {transfer.stripe.index + 1})" if transfer.stripe.count else ""
    return transfer.id, output.state(TransferState.DESCRIPTOR, transfer.state), route


def _route(pair: Transfer | Attempt) -> str:
    return f"{pair.prefill} → {pair.decode}"


def _reason(failure: Failure) -> str:
    return word(FailureReason.DESCRIPTOR, failure.reason) if failure.reason else ""


def _failure(failure: Failure) -> str:
    return ": ".join(filter(None, (_reason(failure), failure.detail)))
