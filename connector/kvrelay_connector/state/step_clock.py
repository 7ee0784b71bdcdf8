"""How long an engine has had work and begun no step, by which its sidecar detects a hung worker."""


class StepClock:
    """The engine's thread sets this clock, and the sidecar link's thread reads it.

    An engine that waits for a hung worker calls no hook, so the clock then runs on.
    """

    def __init__(self) -> None:
        self._since: float | None = None
        """When the engine began its last step or got work after being idle. None while idle."""

    def request_added(self, now: float) -> None:
        if self._since is None:
            self._since = now

    def step_begun(self, now: float) -> None:
        self._since = now

    def went_idle(self) -> None:
        self._since = None

    def age(self, now: float) -> float | None:
        """The seconds without a new step, or None while the engine is idle."""
        since = self._since  # It is read once, because the engine's thread may change it.
        return None if since is None else max(0.0, now - since)
