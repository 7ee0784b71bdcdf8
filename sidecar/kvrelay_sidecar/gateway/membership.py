"""The gateway's use of the stream to the control plane."""

import asyncio
import time

from opentelemetry.trace import Tracer

from kvrelay.v1.cluster_pb2 import JoinResponse, Register
from kvrelay_sidecar.cluster.membership import Membership
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.server import Server
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.trials import Trials


class GatewayMembership(Membership):
    """Rank 0's stream, which also carries the directory, and the gateway's requests and trials."""

    def __init__(
        self,
        identity: Register,
        context: GatewayContext,
        server: Server,
        engine: EngineClient,
        tracer: Tracer,
    ) -> None:
        super().__init__(identity, 0, context.control, context.directory, server, engine)
        self._requests = context.requests
        self._quarantined = context.quarantined
        self._trials = Trials(context, tracer)
        context.directory.on_engine_lost = self._engine_lost

    def registration(self) -> Register:
        register = super().registration()
        register.runs_trials = True
        register.requests.extend(filter(None, (r.running() for r in self._requests.values())))
        return register

    def receive(self, message: JoinResponse) -> None:
        match kind := message.WhichOneof("kind"):
            case "pairing" | "refusal" | "prefill_leg" | "transfer_ended":
                if request := self._requests.get(getattr(message, kind).request_id):
                    request.receive(message)
                return
            case "trial":
                self._trials.start(message.trial)
            case "quarantine":
                self._quarantined.add(time.monotonic(), message.quarantine)
            case "directory":
                now, wait = time.monotonic(), self.control.timings.silence_timeout
                self._directory.apply(now, message.directory, rejoin_seconds=wait)
                if message.directory.complete:
                    asyncio.get_running_loop().call_later(wait, self._directory.expire, now + wait)
        super().receive(message)

    def control_lost(self) -> None:
        self._directory.control_lost()
        super().control_lost()
        self._trials.cancel_all()
        for request in self._requests.values():
            request.control_lost()

    def _engine_lost(self, instance_id: str, cause: str) -> None:
        for request in self._requests.values():
            request.engine_lost(instance_id, cause)
