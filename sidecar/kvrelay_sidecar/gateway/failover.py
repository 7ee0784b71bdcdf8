"""Decides whether another instance may try a request that one has failed.

Nothing here does I/O. `exchange.py` sends the request again.
"""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Literal, Protocol

import msgspec
from msgspec.structs import replace

from kvrelay_sidecar.api.calls import InstanceLost, Unavailable
from kvrelay_sidecar.api.eligibility import Demand
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.cluster.directory import SILENT
from kvrelay_sidecar.gateway.budget import Budget, Suspected
from kvrelay_sidecar.gateway.view import ClusterView

_ANY_LENGTH = 1 << 32
_FULL = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class Progress(Protocol):
    """How far a stream has come, as of the last `catch_up`. `Continuation` is the real one."""

    @property
    def finished(self) -> bool: ...
    @property
    def obstacle(self) -> str: ...
    def catch_up(self) -> None: ...


class Verdict(msgspec.Struct, frozen=True):
    """What follows the failure of an instance: the request ends with `error`, or else goes on."""

    kind: Literal["restarted", "continued", "inexact", "exhausted"] | None
    """The label in the failovers metric, or None if this does not count as a failover."""
    error: ApiError | None = None


class Failover:
    """Counts the instances that have failed one prompt, across all resumptions of its stream."""

    def __init__(self, view: ClusterView, model: str, progress: Progress, budget: Budget) -> None:
        self.failed: list[str] = []
        self.blamed: list[str] = []
        """Those of `failed` that are at fault if another instance can answer."""
        self.streaming = False
        """Whether the client has had tokens, so that another instance has to continue from them."""
        self.demand = Demand(0, "")
        """That of the current prompt, which grows when a stream is resumed."""
        self.is_heavy = False
        """Whether the body could be what keeps an API server from answering: see `Body`."""
        self._view = view
        self._model = model
        self._progress = progress
        self._budget = budget

    def to_avoid(self) -> Sequence[str]:
        return self._view.directory.to_avoid(self._model, self._unfit(self.failed))

    def can_leave(self, instance_id: str) -> bool:
        """Whether to leave a silent instance: the client would still get its whole answer."""
        self._progress.catch_up()
        if self.is_heavy or (self.streaming and self._progress.obstacle):
            return False
        return self._progress.finished or (self._budget.left > 1 and self._can_retry(instance_id))

    def can_move(self, instance_id: str) -> bool:
        """Whether a stream could go on elsewhere with a loan from its instance, which drains."""
        control, directory = self._view.control, self._view.directory
        self._progress.catch_up()
        if self._progress.obstacle or self.demand.local_reason:
            return False
        peer = directory.get(instance_id)
        lends = control.joined and control.settings.share_caches and peer and peer.lends
        return bool(lends) and directory.has_spare(self._model, self._unfit(self.failed))

    def engine_refused(self, instance_id: str, status: int) -> bool:
        """An engine has answered with an error, before any token. Returns whether to try another.

        It may be full, and a 500 may be its own fault. A 400 may be that of its short context,
        since the prompt's length is only an estimate.
        """
        directory = self._view.directory
        if status == HTTPStatus.BAD_REQUEST:
            if instance_id not in directory.too_short(self._model, _ANY_LENGTH, 0, self.failed):
                return False
            self.demand = replace(self.demand, most_prompt_tokens=_ANY_LENGTH)
        elif status not in (HTTPStatus.INTERNAL_SERVER_ERROR, *_FULL):
            return False
        if (self.is_heavy and status not in _FULL) or not self._can_retry(instance_id):
            return False
        self.failed.append(instance_id)
        if status == HTTPStatus.INTERNAL_SERVER_ERROR:
            self.blamed.append(instance_id)
        return True

    def instance_lost(self, instance_id: str, lost: InstanceLost) -> Verdict:
        peer = self._view.directory.get(instance_id)
        if peer and peer.expert_outage and not self.can_leave(instance_id):
            message = f"Instance {instance_id}: {peer.expert_outage}."
            return Verdict(None, ApiError(503, message, retry_after=1))
        if self.is_heavy and peer and peer.state == SILENT:
            cause = f"its many values may be what keeps instance {instance_id} from answering"
            return Verdict("exhausted", Suspected(cause))
        if not (isinstance(lost, Unavailable) or (peer and peer.expert_outage)):
            self._budget.charge(instance_id, str(lost))
        self._view.directory.suspect(instance_id)
        self.failed.append(instance_id)
        self._progress.catch_up()
        if not self._progress.finished and (error := self._budget.error()):
            return Verdict("exhausted", error)
        if self.streaming and self._progress.obstacle:
            return self.cannot_continue(self._progress.obstacle)
        exhausted = len(self.failed) >= self._view.control.settings.max_attempts
        if exhausted and not self._progress.finished:
            message = f"Instance {instance_id} failed to answer: {lost}."
            return Verdict("exhausted", ApiError(502, message))
        return Verdict("continued" if self.streaming else "restarted")

    def cannot_continue(self, obstacle: str) -> Verdict:
        cause = f"Instance {self.failed[-1]} failed" if self.failed else "Its instance was drained"
        message = (
            f"{cause} in mid-stream, and the stream cannot be "
            f"continued exactly because of: {obstacle}."
        )
        return Verdict("inexact", ApiError(502, message))

    def _can_retry(self, instance_id: str) -> bool:
        attempts_left = len(self.failed) + 1 < self._view.control.settings.max_attempts
        unfit = self._unfit([*self.failed, instance_id])
        return attempts_left and self._view.directory.has_spare(self._model, unfit)

    def _unfit(self, failed: list[str]) -> list[str]:
        demand = self.demand
        return failed + self._view.directory.too_short(
            self._model, demand.most_prompt_tokens, demand.output_tokens, failed
        )
