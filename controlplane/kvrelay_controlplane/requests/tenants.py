"""What each tenant has in the cluster, and how much it has been served.

This is start-time fair queueing. Each tenant has a clock, which its tokens advance, the slower the
greater its weight. The tenant whose clock is earliest goes next. An idle tenant saves up no turns:
its clock is never earlier than the earliest of those who waited at the last admission.
"""

from collections import Counter

from kvrelay_controlplane.planning.request import Request


class Tenants:
    def __init__(self) -> None:
        self._requests = Counter[str]()
        """Both the queued and the admitted."""
        self._running: dict[str, set[Request]] = {}
        self._clocks: dict[str, float] = {}
        self._earliest = 0.0

    def served(self, name: str) -> float:
        return max(self._clocks.get(name, 0.0), self._earliest)

    def running(self, name: str) -> int:
        return len(self._running.get(name, ()))

    def is_over_limit(self, request: Request) -> bool:
        return 0 < request.tenant.max_requests < self._requests[request.tenant.name]

    def add(self, request: Request) -> None:
        self._requests[request.tenant.name] += 1

    def admit(self, request: Request) -> None:
        if request.tenant.name:
            waiting = (n for n, count in self._requests.items() if n and count > self.running(n))
            self._earliest = min(map(self.served, waiting), default=self._earliest)
            self.note_running(request)
            self.charge(request, max(1, request.prompt_tokens - request.tokens_held))

    def note_running(self, request: Request) -> None:
        if name := request.tenant.name:
            self._running.setdefault(name, set()).add(request)

    def charge(self, request: Request, tokens: int) -> None:
        if name := request.tenant.name:
            self._clocks[name] = self.served(name) + tokens / request.tenant.weight

    def remove(self, request: Request) -> None:
        self._requests[request.tenant.name] -= 1
        self._running.get(request.tenant.name, set()).discard(request)
