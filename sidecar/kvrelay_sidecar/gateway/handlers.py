"""What each of the clients' routes does with a request that has been admitted and read."""

import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec
from msgspec.structs import replace
from multidict import CIMultiDict

from kvrelay_core.reasons import LocalReason
from kvrelay_sidecar.api.body import HEAVY_VALUES, Body
from kvrelay_sidecar.api.calls import Answer, Call, InstanceLost, end_to_end
from kvrelay_sidecar.api.eligibility import separable_prompts
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.forms import model_of
from kvrelay_sidecar.api.output import output_limit
from kvrelay_sidecar.api.routes import COMPLETIONS, FORMS, RESPONSES, UNSALTED
from kvrelay_sidecar.gateway.budget import Budget, Suspected
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.exchange import Exchange
from kvrelay_sidecar.gateway.job import Job, bounded_name
from kvrelay_sidecar.gateway.large_bodies import work_on
from kvrelay_sidecar.gateway.placement import Assignment
from kvrelay_sidecar.gateway.prompt_list import PromptList
from kvrelay_sidecar.gateway.quarantine import quarantine, refuse_if_quarantined
from kvrelay_sidecar.gateway.responder import Responder
from kvrelay_sidecar.gateway.stored import find_holder, new_response_id, with_id
from kvrelay_sidecar.gateway.unpaired import ask, ask_any, pass_to
from kvrelay_sidecar.gateway.unsplit import UnsplitExchange

_MAX_ATTRIBUTE = 1 << 63
_COUNTS_FIELDS = b"'input': '<dict of "
"""Marks a validation error of vLLM's that says how many fields the request has."""


async def generate(context: GatewayContext, responder: Responder, data: bytes) -> Answer | None:
    await refuse_if_quarantined(context, data)
    body = await _parse(data)
    if body is None:
        responder.assigned(Assignment("", local_reason=LocalReason.INVALID_REQUEST))
        return await _refuse_as_vllm(context, responder, data)
    async with _quarantining(context, data):
        answer = await _run(context, _job(context, responder, body), responder)
    counted = answer and answer.status == 400 and _COUNTS_FIELDS in answer.body
    if counted and responder.assignment and not body.is_heavy:
        # That count includes the fields that we added, so ask again without them.
        with suppress(InstanceLost):
            call = _as_sent(responder, responder.tenant.salted(body).encode())
            return await ask(context, responder.assignment.decode, call)
    return answer


async def unsplit(context: GatewayContext, responder: Responder, data: bytes) -> Answer | None:
    await refuse_if_quarantined(context, data)
    if responder.tenant.entry.own_cache and responder.route in UNSALTED:
        raise ApiError(400, "This route takes no cache_salt, so it cannot keep your cache apart.")
    # A form is passed on unread. Its fields are scalars, which cannot name a peer.
    if responder.route in FORMS and responder.request.content_type == "multipart/form-data":
        named = Body({}).edited(model=await work_on(len(data), lambda: model_of(data)))
        job = replace(_job(context, responder, named), form=data)
    elif (body := await _parse(data)) is None:
        responder.assigned(Assignment("", local_reason=LocalReason.INVALID_REQUEST))
        return await _refuse_as_vllm(context, responder, data)
    else:
        job = _job(context, responder, body)
    async with _quarantining(context, data):
        return await UnsplitExchange(context, job, responder).run()


async def own_engine(context: GatewayContext, responder: Responder, data: bytes) -> Answer:
    try:
        return await ask(context, context.directory.own_id, _as_sent(responder, data))
    except InstanceLost as lost:
        raise ApiError(503, f"This instance cannot answer: {lost}.", retry_after=1) from None


async def stored_response(context: GatewayContext, responder: Responder, _: bytes) -> Answer | None:
    call = _as_sent(responder, b"")
    if holder := await find_holder(context, responder.request.match_info["response_id"]):
        return await pass_to(context, holder, call, responder)
    return await describe(context, responder, b"")


async def tokenize(context: GatewayContext, responder: Responder, data: bytes) -> Answer:
    body = await _parse(data)
    if body is None:
        return await _refuse_as_vllm(context, responder, data)
    call, model = _as_sent(responder, body.encode()), body.text("model")
    # An engine refuses to tokenize more than its context holds, and its answer names that limit.
    shorter = context.directory.too_short(model, sys.maxsize, 0)
    return await ask_any(context, call, model, shorter, once=body.is_heavy)


async def describe(context: GatewayContext, responder: Responder, _: bytes) -> Answer:
    """Serve a route that every engine answers alike, such as `/version`."""
    return await ask_any(context, _as_sent(responder, b""), None)


async def list_models(context: GatewayContext, _: Responder, __: bytes) -> Answer:
    cards = [msgspec.Raw(model.card_json) for model in context.directory.models()]
    listing = msgspec.json.encode({"object": "list", "data": cards})
    return Answer(200, CIMultiDict({"Content-Type": "application/json"}), listing)


@asynccontextmanager
async def _quarantining(context: GatewayContext, data: bytes) -> AsyncIterator[None]:
    try:
        yield
    except Suspected as suspected:
        await quarantine(context, data, suspected.cause)
        raise


async def _run(context: GatewayContext, job: Job, responder: Responder) -> Answer | None:
    if job.route is COMPLETIONS and (
        prompts := await work_on(job.body.size, lambda: separable_prompts(job.body))
    ):
        return await PromptList(context, job, prompts, responder).run()
    previous = job.body.text("previous_response_id") if job.route is RESPONSES else ""
    if previous and (holder := await find_holder(context, previous)):
        responder.assigned(Assignment(holder, local_reason=LocalReason.CHAINED_RESPONSE))
        call = job.call("decode", with_id(job.body, new_response_id(holder)))
        return await pass_to(context, holder, call, responder)
    return await Exchange(context, job, responder).run()


async def _refuse_as_vllm(context: GatewayContext, responder: Responder, data: bytes) -> Answer:
    """Have an engine word the error for a body that is no JSON object, and may be heavy too."""
    return await ask_any(context, _as_sent(responder, data), None, once=len(data) > HEAVY_VALUES)


async def _parse(data: bytes) -> Body | None:
    return await work_on(len(data), lambda: Body.parse(data))


def _headers(responder: Responder) -> CIMultiDict[str]:
    headers = end_to_end(responder.request.headers)
    responder.trace.pass_on(headers)
    return headers


def _as_sent(responder: Responder, data: bytes) -> Call:
    return Call(responder.request.method, responder.target, _headers(responder), data)


def _job(context: GatewayContext, responder: Responder, body: Body) -> Job:
    headers = _headers(responder)
    # As in vLLM, the header outranks the field. All legs get the same id, so failover keeps it.
    request_id = headers.get("x-request-id") or body.text("request_id")
    if not request_id:
        request_id = headers["x-request-id"] = secrets.token_hex(8)
    model = bounded_name(body.text("model"))
    name, budget = bounded_name(request_id), Budget(context)
    tenant, trace = responder.tenant, responder.trace
    job = Job(
        responder.route, tenant.salted(body), model, headers, name, trace, budget, tenant=tenant
    )
    if request_id.isascii() and request_id.isprintable():
        responder.request_id = job.client_request_id
    if job.trace.span.is_recording():
        job.trace.span.set_attributes(_gen_ai_attributes(job))
    return job


def _gen_ai_attributes(job: Job) -> dict[str, str | float]:
    numbers = {
        "max_tokens": output_limit(job.route, job.body),
        "temperature": job.body.get("temperature"),
        "top_p": job.body.get("top_p"),
        "choice.count": job.body.integer("n"),
    }
    attributes: dict[str, str | float] = {"gen_ai.provider.name": "vllm"}
    if job.model:
        attributes["gen_ai.request.model"] = job.model
    for name, value in numbers.items():
        if isinstance(value, int | float) and abs(value) < _MAX_ATTRIBUTE:
            attributes[f"gen_ai.request.{name}"] = value
    return attributes
