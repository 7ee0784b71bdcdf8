"""Chains of legs on stepped engines, with the test as their gateway and their control plane."""

import itertools
import time

from kvrelay.v1 import connector_pb2 as pb
from kvrelay_core.engine_config import Ticket
from tests.connector.transfers import pull_order

_numbers = itertools.count()


class Chain:
    """`lender` lends to the first of `engines`, and the last of them answers.

    With `cut`, the read of the loan fails, and the loan is abandoned.
    """

    def __init__(self, lender, *engines, prompt, keys=None, cut=False):
        name = f"c{next(_numbers)}"
        self.loan_id, self.transfer_id = f"{name} loan", f"{name} transfer"
        self._ends = {self.loan_id: (lender, engines[0]), self.transfer_id: engines}
        self._cut = cut
        self.finished, self.counts, self.missed = {}, [], False
        alignment = engines[0].description.block_size
        tickets = [Ticket("prefill", self.loan_id, self.loan_id, "secret", True, alignment)]
        if len(engines) == 2:
            lease = self.transfer_id, self.transfer_id, "secret"
            tickets.append(Ticket("prefill", *lease, load_transfer_id=self.loan_id))
        tickets.append(Ticket("decode", tickets[-1].transfer_id))

        legs = list(zip((lender, *engines), tickets, strict=True))
        for engine in (lender, *engines):
            engine.link.reports.clear()
        for number, (engine, ticket) in enumerate(legs):
            params = ticket.to_params() | (keys.to_params() if keys else {})
            outputs = 3 if ticket.leg == "decode" else 1
            self.answer = engine.add(f"{name} {number}", prompt, outputs, params)
        self._run(list(dict.fromkeys((lender, *engines))))
        assert self.answer.num_output_tokens == 3
        self.computed = [engine.computed[f"{name} {n}"] for n, (engine, _) in enumerate(legs)]
        """The prompt tokens that each leg computed."""

    @property
    def lent(self):
        return self.finished[self.loan_id].tokens_pulled

    def _run(self, engines):
        deadline = time.monotonic() + 60
        while not all(engine.idle for engine in engines):
            assert time.monotonic() < deadline
            for engine in engines:
                engine.step()
                while engine.link.reports:
                    self._relay(engine.link.reports.pop(0))
            time.sleep(0.0002)  # Lets the transport's threads run.
        for engine in engines:
            engine.settle()
            assert engine.used_blocks == 0

    def _relay(self, report):
        kind = report.WhichOneof("kind")
        body = getattr(report, kind)
        source, sink = self._ends.get(getattr(body, "transfer_id", ""), (None, None))
        if kind == "chunk_announced":
            order = pull_order(source, body)
            order.pull_order.end_token = body.end_token
            if self._cut and body.transfer_id == self.loan_id:
                order.pull_order.read_token = "not the lease's"
            sink.link.command(order)
        elif kind in ("lease_ended", "pull_failed"):
            assert body.transfer_id == self.loan_id and (self._cut or kind == "lease_ended"), body
            self.missed = kind == "lease_ended"
            sink.link.command(pb.Command(abandon=pb.Abandon(transfer_id=body.transfer_id)))
        elif kind == "load_finished":
            self.finished[body.transfer_id] = body
            source.link.command(pb.Command(release=pb.Release(lease_id=body.transfer_id)))
        elif kind == "leg_counted":
            tokens = body.tokens
            self.counts.append((tokens.found, tokens.pulled, tokens.computed, tokens.wasted))
