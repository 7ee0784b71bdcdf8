"""The requests that wait for admission: a line for each model and tenant, in priority order."""

import bisect
from collections.abc import Callable

from kvrelay_controlplane.planning.request import Request


def urgency(request: Request) -> tuple[int, int]:
    """Sorts the most urgent request first. As in vLLM, a lower priority goes earlier."""
    return request.priority, request.order


class RequestQueue:
    """A priority counts within a tenant. Among tenants, the one that is least `served` is next."""

    def __init__(self, served: Callable[[str], float]) -> None:
        self._served = served
        self._lines: dict[str, dict[str, list[Request]]] = {}
        """By model, and then by tenant."""
        self.size = 0

    def turn(self, request: Request) -> tuple[float, int, int]:
        """Sorts first the one among the heads of several lines that is to go first."""
        tenant = request.tenant.name
        return self._served(tenant), 0 if tenant else request.priority, request.order

    def head(self, model: str) -> Request | None:
        lines = self._lines.get(model)
        return min((line[0] for line in lines.values()), key=self.turn) if lines else None

    def add(self, request: Request) -> None:
        line = self._lines.setdefault(request.model, {}).setdefault(request.tenant.name, [])
        bisect.insort(line, request, key=urgency)
        self.size += 1

    def place(self, request: Request) -> int:
        """About how many of its model's requests go before it, since tenants take turns."""
        own, lines = self._place_in_line(request), self._lines.get(request.model, {})
        return sum(
            min(len(line), round(own * line[0].tenant.weight / request.tenant.weight))
            for line in lines.values()
        )

    def discard(self, request: Request) -> None:
        line, place = self._line(request), self._place_in_line(request)
        if place < len(line) and line[place] is request:
            del line[place]
            self.size -= 1
            if not line:
                del self._lines[request.model][request.tenant.name]
                if not self._lines[request.model]:
                    del self._lines[request.model]

    def heads(self) -> list[Request]:
        return [line[0] for by_tenant in self._lines.values() for line in by_tenant.values()]

    def first_to_refuse(self) -> Request:
        """The last of the longest line, so that one backlog cannot shut out any other."""
        lines = (line for by_tenant in self._lines.values() for line in by_tenant.values())
        return max(lines, key=lambda it: (len(it) / it[0].tenant.weight, urgency(it[-1])))[-1]

    def _line(self, request: Request) -> list[Request]:
        return self._lines.get(request.model, {}).get(request.tenant.name, [])

    def _place_in_line(self, request: Request) -> int:
        return bisect.bisect_left(self._line(request), urgency(request), key=urgency)
