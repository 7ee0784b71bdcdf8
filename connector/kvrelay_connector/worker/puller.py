"""Runs a worker's pulls on threads, so that no stream ever waits for a peer."""

import contextlib
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from kvrelay.v1.connector_pb2 import PullOrder
from kvrelay.v1.types_pb2 import FAILURE_REASON_INTERNAL, Failure
from kvrelay_connector.state.errors import ReadError
from kvrelay_connector.state.fetch import Delivery, Fetch
from kvrelay_connector.state.messages import Begin, Order, Result, Stop
from kvrelay_connector.state.pulls import Pulls
from kvrelay_connector.transport.reader import KvReader

logger = logging.getLogger("vllm.kvrelay")

# A read spends most of its life waiting for layers. Threads are made only as they are needed.
_MAX_READS = 256
_NAP_SHARE, _MAX_NAP_SECONDS = 0.05, 0.1


class Puller:
    """Guards `Pulls` with a lock, and gives each fetch that it starts to a thread."""

    def __init__(self, pulls: Pulls, reader: KvReader) -> None:
        self._pulls = pulls
        self._reader = reader
        self._lock = threading.Condition()
        self._patience = 0.0
        """The seconds for which the current step may yet wait for layers."""
        self._is_synchronous = False
        self._threads = ThreadPoolExecutor(_MAX_READS, "kvrelay-pull")
        self._threads.submit(lambda: None)  # Start one thread now, in case none can be made later.

    def apply(self, instruction: Begin | Order | Stop) -> None:
        with self._lock:
            match instruction:
                case Begin():
                    self._pulls.begin(time.monotonic(), instruction)
                    if instruction.patience:
                        self._is_synchronous, self._patience = True, instruction.patience
                case Order():
                    self._pulls.order(instruction)
                case Stop():
                    self._pulls.stop(instruction.transfer_id)
            self._start_fetches()

    def extend(self, order: PullOrder) -> None:
        with self._lock:
            self._pulls.extend(order)
            self._start_fetches()

    def await_layer(self, layer: int) -> None:
        """Hold the engine's thread until any synchronous load has this layer, or has failed."""
        if self._is_synchronous:
            began = time.monotonic()
            with self._lock:
                self._lock.wait_for(lambda: self._pulls.is_ready(layer), self._patience)
                self._pulls.use(layer)
            self._patience -= time.monotonic() - began

    def finish_step(self) -> None:
        if self._is_synchronous:
            self._is_synchronous = False
            with self._lock:
                self._pulls.end_step()

    def nap(self) -> None:
        """Hold an engine that has nothing else to do, until a pull has news.

        A new request cannot wake it. So it naps only briefly beside the time that its pulls take.
        """
        with self._lock:
            longest = min(_NAP_SHARE * self._pulls.youngest_age(time.monotonic()), _MAX_NAP_SECONDS)
            self._lock.wait_for(lambda: self._pulls.has_news, longest)

    def take_results(self) -> list[Result]:
        with self._lock:
            return self._pulls.take_results(time.monotonic())

    def close(self) -> None:
        with self._lock:
            self._pulls.stop_all()
        self._threads.shutdown()
        self._reader.close()

    def _start_fetches(self) -> None:
        for fetch in self._pulls.start_fetches():
            if self._is_synchronous:
                fetch.on_layer = self._wake_engine
            # If no thread can be made, the pool raises, but keeps the read queued for another.
            with contextlib.suppress(RuntimeError):
                self._threads.submit(self._run, fetch)

    def _run(self, fetch: Fetch) -> None:
        outcome = self._read(fetch)
        with self._lock:
            if isinstance(outcome, Delivery):
                self._pulls.delivered(fetch, outcome)
            else:
                self._pulls.failed(fetch, outcome)
            self._start_fetches()
            self._lock.notify()

    def _wake_engine(self) -> None:
        with self._lock:
            self._lock.notify()

    def _read(self, fetch: Fetch) -> Delivery | Failure:
        try:
            return self._reader.read(fetch)
        except ReadError as error:
            if not fetch.cancelled:
                logger.warning("Transfer %s: a read failed: %s", fetch.transfer_id, error)
            return error.failure
        except Exception as error:
            logger.exception("Transfer %s: the transport failed", fetch.transfer_id)
            return Failure(reason=FAILURE_REASON_INTERNAL, detail=repr(error))
