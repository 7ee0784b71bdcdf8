"""The requests that wait for admission: one line for each model, in priority order."""

import bisect

from kvrelay_controlplane.planning.request import Request


def urgency(request: Request) -> tuple[int, int]:
    """Sorts the most urgent request first. As in vLLM, a lower priority goes earlier."""
    return request.priority, request.order


class RequestQueue:
    def __init__(self) -> None:
        self._lines: dict[str, list[Request]] = {}
        self.size = 0

    def head(self, model: str) -> Request | None:
        line = self._lines.get(model)
        return line[0] if line else None

    def add(self, request: Request) -> None:
        bisect.insort(self._lines.setdefault(request.model, []), request, key=urgency)
        self.size += 1

    def place(self, request: Request) -> int:
        """How many of its model's requests go before it."""
        return bisect.bisect_left(self._lines.get(request.model, []), urgency(request), key=urgency)

    def discard(self, request: Request) -> None:
        line, place = self._lines.get(request.model, []), self.place(request)
        if place < len(line) and line[place] is request:
            del line[place]
            self.size -= 1
            if not line:
                del self._lines[request.model]

    def heads(self) -> list[Request]:
        return [line[0] for line in self._lines.values()]

    def first_to_refuse(self) -> Request:
        """The last of the longest line, so that one model's backlog cannot shut out another's."""
        return max(self._lines.values(), key=lambda line: (len(line), urgency(line[-1])))[-1]
