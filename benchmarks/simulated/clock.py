"""Runs asyncio in simulated time."""

import asyncio
import selectors


class _TimeMachine(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise RuntimeError("every simulated task waits for another")
        self.now += timeout
        return []


class _SimulatedLoop(asyncio.SelectorEventLoop):
    """Where it would sleep, its clock jumps."""

    def __init__(self):
        self._machine = _TimeMachine()
        super().__init__(self._machine)

    def time(self):
        return self._machine.now


def now():
    return asyncio.get_running_loop().time()


def simulate(coroutine):
    with asyncio.Runner(loop_factory=_SimulatedLoop) as runner:
        return runner.run(coroutine)
