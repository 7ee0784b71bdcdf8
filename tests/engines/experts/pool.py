"""A fleet whose engines leave their experts to FFN workers."""

import contextlib
from collections import Counter

from kvrelay.v1 import types_pb2 as types
from tests.engines.answers import ask, ask_all, assert_equal
from tests.engines.checks import assert_pulled
from tests.engines.fleet import START_SECONDS, Fleet, http, metrics
from tests.engines.processes import Process, eventually, free_port

TOKENS = "kvrelay_ffn_tokens_total"
CALLS = "kvrelay_ffn_calls_total"


class Worker(Process):
    def __init__(self, fleet, name, model, args):
        self.id = name
        self._fleet = fleet
        address = f"127.0.0.1:{free_port()}"
        self.http = http(f"http://{address}")
        command = ["kvrelay_cli", "ffn", model, "--id", name, "--http", address]
        command += ["--control", ",".join(fleet.addresses), "--", *args]
        super().__init__(command, fleet.folder / f"{name}.log", fleet.env)

    @property
    def record(self):
        return self._fleet.admin.instance(self.id)


class PooledFleet(Fleet):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.workers = []

    def add_workers(self, count, model, args):
        for _ in range(count):
            self.workers.append(Worker(self, f"ffn-{len(self.workers)}", model, args))

    def attend(self, name, model, args, *flags):
        return self.serve(name, model, args, proxied=False, flags=["--remote-experts", *flags])

    def wait_ready(self):
        def workers_are_ready():
            for process in [*self.workers, *self.instances.values()]:
                process.check_running()
            self.records()  # Fails as an assertion for as long as there is no control plane.
            ready = {i.id for i in self.admin.instances() if i.state == types.INSTANCE_STATE_READY}
            assert ready >= {worker.id for worker in self.workers}

        eventually(workers_are_ready, START_SECONDS, interval=0.3)
        super().wait_ready()

    def close(self):
        super().close()
        for worker in self.workers:
            worker.close()

    @contextlib.contextmanager
    def counting(self):
        """Gives a list that, afterwards, has the growth of each worker's metrics."""
        before, growth = [metrics(worker.http) for worker in self.workers], []
        yield growth
        growth += [metrics(w.http) - was for w, was in zip(self.workers, before, strict=True)]


def total(growth):
    return sum(growth, Counter())


def check_disaggregated(fleet, plain, bodies, calls_per_token):
    """Equal, with all KV pulled, and with each token through the pool as often as it should be.

    The decode engine computes the prompt's last token again, and nobody the last one generated.
    """
    with fleet.counting() as growth:
        answers = ask_all([instance.http for instance in fleet.instances.values()], bodies)
    for body, answer in zip(bodies, answers, strict=True):
        assert_equal(answer, ask(plain.http, body))
        assert_pulled(fleet.transfer(answer), answer.usage[0])
    assert total(growth)[TOKENS] == calls_per_token * sum(sum(a.usage) for a in answers)
    return growth


def check_alone(fleet, plain, instance, bodies, calls_per_token):
    """The same for one engine, which reads the prompts and writes the answers itself."""
    with fleet.counting() as growth, instance.engine_http() as engine:
        answers = ask_all([engine], bodies)
    for body, answer in zip(bodies, answers, strict=True):
        assert_equal(answer, ask(plain.http, body))
    assert total(growth)[TOKENS] == calls_per_token * sum(sum(a.usage) - 1 for a in answers)
    return growth
