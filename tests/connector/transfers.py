"""Whole transfers between two stepped engines, with the test as their control plane."""

import itertools
import random
import time

import pytest

from kvrelay.v1 import connector_pb2 as pb
from kvrelay_core.engine_config import Ticket
from kvrelay_core.topology import mismatch

_numbers = itertools.count()


def fresh(tokens):
    return random.Random(next(_numbers)).choices(range(100, 1000), k=tokens)


def host_tier(size=1 << 20):
    extra = {"cpu_bytes_to_use": size}
    sibling = {"kv_connector": "OffloadingConnector", "kv_role": "kv_producer"}
    return [sibling | {"kv_connector_extra_config": extra}]


def finish(engine, request):
    while not request.is_finished():
        engine.step()
    engine.settle()


def warm(engine, prompt):
    finish(engine, engine.add(f"warm {next(_numbers)}", [*prompt, 5]))


def pull_order(source, announced):
    order = pb.PullOrder(
        transfer_id=announced.transfer_id,
        attempt=1,
        lease_id=announced.lease_id,
        read_token="secret",
        incarnation=source.description.incarnation,
        ranks=source.description.ranks,
        topology=source.description.topology,
        prompt_digest=announced.prompt_digest,
        chunks=[announced.chunk],
        checksum=True,
    )
    return pb.Command(pull_order=order)


class Transfer:
    """Plays the control plane for one prompt, and gives up once `cut` tokens have arrived."""

    def __init__(self, p, d, prompt, cut=None, answer_tokens=3, keys=None, tail=0):
        assert mismatch(p.description, d.description) == ""
        self.id, self._p, self._d, self._cut = f"t{next(_numbers)}", p, d, cut
        self.chunks, self.bytes_pulled, self.most_pins, self.finished = [], 0, 0, None
        self.steps = []
        """For each chunk, the tokens of the step that computed it."""
        prefix = keys.to_params() if keys else {}
        head = {"tail_tokens": tail, "alignment": d.description.block_size} if tail else {}
        prefill = Ticket("prefill", self.id, self.id, "secret", **head)
        decode = Ticket("decode", self.id)
        p.add(self.id, prompt, params=prefill.to_params() | prefix)
        answer = d.add(self.id, prompt, answer_tokens, decode.to_params() | prefix)
        deadline = time.monotonic() + 60
        while not (p.idle and d.idle):
            assert time.monotonic() < deadline
            for engine in (p, d):
                engine.step()
                while engine.link.reports:
                    self._relay(engine.link.reports.pop(0))
            time.sleep(0.0002)  # Lets the transport's threads run.
        for engine in (p, d):
            engine.settle()
            assert engine.used_blocks == 0
        assert answer.num_output_tokens == answer_tokens
        self.computed_on_decode = d.computed[self.id]
        self.computed = p.computed[self.id] + d.computed[self.id]

    @property
    def account(self):
        finished = self.finished
        return finished.tokens_cached, finished.tokens_pulled, finished.tokens_recomputed

    def blocks_by_group(self):
        runs = sorted((run for c in self.chunks for run in c.blocks), key=lambda run: run.group)
        groups = itertools.groupby(runs, lambda run: run.group)
        return sorted(sum(len(run.block_ids) for run in group) for _, group in groups)

    def _relay(self, report):
        match report.WhichOneof("kind"):
            case "chunk_announced":
                self._order(report.chunk_announced)
            case "usage":
                self.most_pins = max(self.most_pins, report.usage.pinned_blocks)
            case "chunk_arrived":
                self.bytes_pulled += report.chunk_arrived.bytes_pulled
                if report.chunk_arrived.timeline.end_token == self._cut:
                    abandon = pb.Abandon(transfer_id=self.id)
                    self._d.link.command(pb.Command(abandon=abandon))
            case "load_finished":
                self.finished = report.load_finished
                self._p.link.command(pb.Command(release=pb.Release(lease_id=self.id)))
            case "pull_failed" | "lease_ended":
                pytest.fail(str(report))

    def _order(self, announced):
        self.chunks.append(announced.chunk)
        self.steps.append(announced.step_tokens)
        if self._cut is None or announced.chunk.end_token <= self._cut:
            order = pull_order(self._p, announced)
            order.pull_order.end_token, order.pull_order.is_head = announced.end_token, True
            self._d.link.command(order)
