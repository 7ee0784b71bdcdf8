"""Serves trials: the requests that an operator sends through the control plane."""

import asyncio
import logging
import secrets

from msgspec.structs import replace
from opentelemetry.trace import SpanKind, Tracer

from kvrelay.v1.cluster_pb2 import JoinRequest, TrialAnswer, TrialOrder
from kvrelay_core.timing import seconds
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.calls import Answer
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.exchange import Exchange
from kvrelay_sidecar.gateway.job import NoClient, own_job
from kvrelay_sidecar.gateway.placement import Assignment
from kvrelay_sidecar.telemetry.spans import Trace, start_trace

log = logging.getLogger(__name__)

MAX_ANSWER_BYTES = 4 << 20


class Trials:
    """Runs each TrialOrder as a client's request would run, and sends back a TrialAnswer."""

    def __init__(self, context: GatewayContext, tracer: Tracer) -> None:
        self._context = context
        self._tracer = tracer
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, order: TrialOrder) -> None:
        self._tasks.add(task := asyncio.create_task(self._run(order)))
        task.add_done_callback(self._tasks.discard)

    def cancel_all(self) -> None:
        """Only the control plane that ordered a trial has a caller waiting for its answer."""
        for task in self._tasks:
            task.cancel()

    async def _run(self, order: TrialOrder) -> None:
        trace = start_trace(self._tracer, "kvrelay.request", SpanKind.SERVER, {})
        result, timeout = TrialAnswer(id=order.id), seconds(order.timeout)
        try:
            async with asyncio.timeout(timeout):
                answer = await self._serve(order, trace)
            result.status, result.answer_json = answer.status, answer.body
        except ApiError as error:
            result.status, result.problem = error.status, error.message
        except TimeoutError:
            result.status, result.problem = 504, f"No answer came within {timeout:g} s."
        except Exception:
            log.exception("cannot serve a trial")
            result.status, result.problem = 500, "kvrelay failed: see the sidecar's log."
        finally:
            trace.span.end()
        self._context.control.send(JoinRequest(trial_answer=result))

    async def _serve(self, order: TrialOrder, trace: Trace) -> Answer:
        body = Body.parse(order.request_json)
        if body is None:
            raise ApiError(400, "The request is not a JSON object.")
        # Under a salt that nobody has used, no engine finds any of the prompt in its prefix cache.
        body = body.edited(model=order.model, stream=False, cache_salt=secrets.token_hex(16))
        job = replace(own_job(self._context, "check", body, trace), trial_id=order.id)
        answer = await Exchange(self._context, job, _OnlyOn(order.decode)).run()
        if answer is None or len(answer.body) > MAX_ANSWER_BYTES:
            raise ApiError(400, f"The answer is a stream, or longer than {MAX_ANSWER_BYTES} bytes.")
        return answer


class _OnlyOn(NoClient):
    """A `ResponseWriter` that fails a trial which is assigned to any other instance."""

    def __init__(self, decode: str) -> None:
        self._decode = decode

    def assigned(self, assignment: Assignment) -> None:
        if assignment.decode != self._decode:
            raise ApiError(503, f"Instance {self._decode} cannot take the request.")
