"""Limits how many engines one request can stop.

Some requests crash or hang whichever engine computes them. Retries would carry such a request
through the whole fleet. It differs from a bystander only in that it loses engine after engine. So
a request fails once it has lost the policy's `max_lost_engines`, and its body is quarantined.
"""

from kvrelay_core.names import sidecar_id
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.gateway.view import ClusterView

_DEFAULT_LIMIT = 2


class Suspected(ApiError):
    """The request may be what has stopped engines, so it must not be sent to any other."""

    def __init__(self, cause: str) -> None:
        super().__init__(502, f"The request is not retried, because {cause}.")
        self.cause = cause


class Budget:
    """The engines that one client's request has lost, over all of its legs and continuations."""

    def __init__(self, view: ClusterView) -> None:
        self.lost: dict[str, str] = {}
        """By sidecar, how its engine was lost. All data-parallel ranks of an engine go together."""
        self._view = view

    @property
    def left(self) -> int:
        return (self._view.control.settings.max_lost_engines or _DEFAULT_LIMIT) - len(self.lost)

    def charge(self, instance_id: str, cause: str) -> None:
        self.lost.setdefault(sidecar_id(instance_id), cause)

    def error(self) -> Suspected | None:
        """The request's error, if it may not go on to another engine."""
        if self.left > 0:
            return None
        losses = ", ".join(f"{name} ({cause})" for name, cause in self.lost.items())
        return Suspected(f"it may crash or hang the engines that compute it. It has lost {losses}")
