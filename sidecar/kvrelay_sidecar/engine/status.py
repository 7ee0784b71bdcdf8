"""What a sidecar knows of its own instance: facts go in, and a status comes out."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from kvrelay.v1.cluster_pb2 import InstanceStatus, Model
from kvrelay.v1.types_pb2 import Engine, InstanceState
from kvrelay_core.names import word
from kvrelay_core.timing import Timings

log = logging.getLogger(__name__)

_WORKING = (InstanceState.INSTANCE_STATE_READY, InstanceState.INSTANCE_STATE_DRAINING)


class Instance:
    """Derives the status of one data-parallel rank from its process, connector and API server."""

    def __init__(self, amend: Callable[[InstanceStatus], None] = lambda _: None) -> None:
        """`amend` adds to each status what is known of the server as a whole."""
        self.timings = Timings()
        self.engine: Engine | None = None
        self.has_been_ready = False
        self.draining = False
        """Whether the sidecar has been told to shut down, and is finishing its work."""
        self.stopping = False
        """Whether the sidecar is stopping its engine, so that changes are not worth logging."""
        self.on_change: Callable[[InstanceStatus], None] = lambda _: None
        self._wake = asyncio.Event()
        self._amend = amend
        self._pid = 0
        self.models: Sequence[Model] = ()
        """As the engine lists them, before any amendment."""
        self._problem = "waiting for the engine"
        self._step_seconds = 0.0
        """How long the engine's current step had taken, as of its connector's last heartbeat."""
        self._worked: float | None = None
        """When this run of the engine was last seen to work, or None if it has yet to come up."""
        self._connector_heard = self._server_heard = self._reviewed = time.monotonic()
        self.status = self._derive()

    @property
    def is_up(self) -> bool:
        """Whether this incarnation of the engine has come up, even if it is silent now."""
        return self.status.HasField("engine")

    def seconds_stuck(self) -> float:
        """For how long an engine that had come up has been hung, silent or not serving."""
        return 0.0 if self._worked is None else self._reviewed - self._worked

    def engine_started(self, pid: int) -> None:
        self._pid, self._worked = pid, None
        self.not_serving("the engine is loading")

    def engine_exited(self, ending: str) -> None:
        self._pid = 0
        self.engine = None
        self.not_serving(f"the engine {ending}")

    def connector_attached(self, engine: Engine) -> None:
        self.engine, self._step_seconds = engine, 0.0
        self._connector_heard = time.monotonic()
        self.not_serving("the engine is starting its API server")
        self.wake_sleepers()

    def set_timings(self, timings: Timings) -> None:
        if timings != self.timings:
            self.timings = timings
            # The engine's old heartbeat interval may be longer than the new silence timeout.
            self._restart_silence()
            self.wake_sleepers()

    def connector_detached(self) -> None:
        if self.engine:
            self.engine = None
            self.not_serving("the engine's connector has gone")

    def connector_heard(self, step_seconds: float) -> None:
        self._connector_heard, self._step_seconds = time.monotonic(), step_seconds
        self.review()

    def serving(self, models: Sequence[Model] | None) -> None:
        """The engine passed a health check. `models` is None if they were not read again."""
        self._server_heard = time.monotonic()
        if models is not None and self.engine:
            self.models = models
            self._problem = ""
        self.review()

    def not_serving(self, problem: str) -> None:
        self._problem = problem
        self.review()

    def drain(self) -> None:
        self.draining = True
        self.review()

    def seconds_until_silent(self) -> float:
        heard = min(self._connector_heard, self._server_heard)
        return heard + self.timings.silence_timeout - time.monotonic()

    async def sleep(self, seconds: float) -> None:
        """Sleep between periodic checks. A new connector or new timings end the sleep early."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wake.wait()

    def review(self) -> None:
        """Publish any change. This is called at least once a heartbeat."""
        previous, self._reviewed = self._reviewed, time.monotonic()
        if self._reviewed - previous > self.timings.silence_timeout * 3 / 4:
            self._restart_silence()  # This process was paused, so the engine is not to blame.
        status = self._derive()
        if status.state in _WORKING:
            self._worked = self._reviewed
        self._amend(status)
        if status == self.status:
            return
        news = (status.state, status.detail) != (self.status.state, self.status.detail)
        if news and not self.stopping:
            state = word(InstanceState.DESCRIPTOR, status.state)
            log.info("instance is %s%s", state, status.detail and f": {status.detail}")
        self.status = status
        self.has_been_ready |= self.is_up
        self.on_change(status)

    def wake_sleepers(self) -> None:
        self._wake.set()
        self._wake = asyncio.Event()

    def _restart_silence(self) -> None:
        if self.status.state != InstanceState.INSTANCE_STATE_SILENT:
            self._connector_heard = self._server_heard = time.monotonic()

    def _derive(self) -> InstanceStatus:
        status = InstanceStatus(models=self.models, engine_pid=self._pid)
        if self._problem or not self.engine:
            status.state, status.detail = InstanceState.INSTANCE_STATE_STARTING, self._problem
            return status
        status.engine.CopyFrom(self.engine)
        if self.seconds_until_silent() <= 0:
            status.state = InstanceState.INSTANCE_STATE_SILENT
            status.detail = "the engine has stopped answering"
        elif self._step_seconds >= self.timings.step_timeout:
            status.state = InstanceState.INSTANCE_STATE_SILENT
            status.detail = (
                f"the engine hangs: a step has taken over {self.timings.step_timeout:g} s"
            )
        elif self.draining:
            status.state = InstanceState.INSTANCE_STATE_DRAINING
            status.detail = "the sidecar is shutting down"
        else:
            status.state = InstanceState.INSTANCE_STATE_READY
        return status


def is_up(ranks: Mapping[int, Instance], dp_rank: int | None) -> bool:
    instance = ranks.get(dp_rank or 0)
    return instance is not None and instance.is_up
