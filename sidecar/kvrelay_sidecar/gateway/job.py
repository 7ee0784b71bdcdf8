"""A client's request as the gateway works on it."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import msgspec
from multidict import CIMultiDict

from kvrelay.v1.cluster_pb2 import Move
from kvrelay_core.engine_config import PrefixKeys
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.calls import Call, Leg
from kvrelay_sidecar.api.eligibility import Demand
from kvrelay_sidecar.api.routes import COMPLETIONS, Route
from kvrelay_sidecar.gateway.budget import Budget
from kvrelay_sidecar.gateway.placement import Assignment
from kvrelay_sidecar.gateway.tenants import Tenant
from kvrelay_sidecar.gateway.view import ClusterView
from kvrelay_sidecar.telemetry.spans import Trace

_MAX_NAME_LENGTH = 512
_INT64 = 1 << 63


class Job(msgspec.Struct, frozen=True):
    """A parsed request for an engine to compute, which stays the same through every failover."""

    route: Route
    body: Body
    model: str
    headers: CIMultiDict[str]
    """The headers that every leg passes to its engine."""
    client_request_id: str
    trace: Trace
    budget: Budget
    trial_id: str = ""
    """Set only by the control plane's order, never from anything that a client sends."""
    committed: bool = False
    """As in `PairRequest`."""
    tenant: Tenant = Tenant()
    form: bytes = b""
    """If the request is a form, every leg's body. `body` then has only its model."""

    @property
    def priority(self) -> int:
        priority = self.body.integer("priority") or 0
        if header := self.headers.get("x-vllm-priority"):
            with suppress(ValueError):
                priority = int(header)
        return max(-_INT64, min(priority, _INT64 - 1))

    def call(self, leg: Leg, body: Body, transfer_id: str = "") -> Call:
        data = self.form or body.encode()
        return Call("POST", self.route.path, self.headers, data, leg, transfer_id)


class Prompt(msgspec.Struct, frozen=True):
    """The body that a job's legs are made from, with what has been worked out about it."""

    body: Body
    demand: Demand
    prefix: PrefixKeys | None
    move: Move | None = None
    """Set if the prompt is to run only with a loan from the draining instance that has it."""
    is_continued: bool = False


class ResponseWriter(Protocol):
    """Takes a request's output: for its client, or to merge it with other prompts' output."""

    def assigned(self, assignment: Assignment) -> None:
        """The request is about to be sent to an instance. This is called again on failover."""

    def accepted(self, headers: CIMultiDict[str]) -> None:
        """An engine has begun a stream with these headers. Another may yet take its place."""

    async def send(self, events: bytes, on_stall: Callable[[], None]) -> None:
        """Pass on whole events. They count as sent even if the wait for the reader is cancelled.

        `on_stall` is called if that wait is a long one.
        """


class NoClient:
    """The `ResponseWriter` of a job that asks for no stream, and that the gateway itself began."""

    def assigned(self, assignment: Assignment) -> None:
        pass

    def accepted(self, headers: CIMultiDict[str]) -> None:
        pass

    async def send(self, events: bytes, on_stall: Callable[[], None]) -> None:
        pass


def own_job(view: ClusterView, purpose: str, body: Body, trace: Trace) -> Job:
    """A completion that no client has sent. Its request id begins with `purpose`."""
    request_id = f"{purpose}-{secrets.token_hex(8)}"
    headers = CIMultiDict({"content-type": "application/json", "x-request-id": request_id})
    trace.pass_on(headers)
    return Job(COMPLETIONS, body, body.text("model"), headers, request_id, trace, Budget(view))


def bounded_name(name: str) -> str:
    """Make a name that a client chose short and valid enough for a proto, a span or a log."""
    return name[:_MAX_NAME_LENGTH].encode(errors="replace").decode()
