"""Time to first token and exposed transfer, beside plain vLLM and NixlConnector."""

from collections import defaultdict
from statistics import median

from benchmarks.figures import Figure, noise, percent
from benchmarks.network import in_private_network
from benchmarks.pipeline import Prefill, wire_ms
from benchmarks.systems import (
    CHUNK,
    LAYERS,
    LINKS,
    TOKEN_BYTES,
    Peer,
    Plain,
    Relay,
    Testbed,
)
from tests.engines.answers import token_ids
from tests.engines.models import BLOCK, smollm_shaped

ROUNDS = 3
LENGTHS = (256, 1000, 2000)
SLOW = "200 Mbit/s"
FLOOR_MARGIN = 10
"""In percent of the time on the wire: the last block's padding, the first layer, the last token."""


def run(logs):
    return figures(in_private_network(measure, logs, smollm_shaped(), {}, list(LINKS), ROUNDS))


def measure(logs, model, env, links, rounds):
    """Each round's timing, by system, link and length. Plain vLLM moves nothing, and runs once."""
    timings = defaultdict(list)
    with Testbed(logs, model, env) as bed:
        plain, ours, peer = Plain(bed), Relay(bed), Peer(bed, links)
        bed.wait_ready()
        # What has the tightest target, kvrelay on the slow link, runs next to plain vLLM.
        turns = [(plain, SLOW), *((system, link) for link in links for system in (ours, peer))]
        for system, link in turns:
            system.time(token_ids(CHUNK + 1, f"warm-up {link}"), link)
        for n in range(rounds):
            for length in LENGTHS:
                for system, link in reversed(turns) if n % 2 else turns:
                    timing = system.time(token_ids(length, f"{link} {n}"), link)
                    timings[system.name, link, length].append(timing)
                answers = {timings[s.name, SLOW, length][-1].text for s in (plain, ours, peer)}
                assert len(answers) == 1, f"the systems disagree: {answers}"
        ours.fleet.assert_clean()
    return dict(timings)


def figures(timings):
    links = [link for link in LINKS if (Relay.name, link, LENGTHS[0]) in timings]
    cases = [Case(timings, link, length) for link in links for length in LENGTHS]
    plain = [of(timings[Plain.name, SLOW, length], "first_token") for length in LENGTHS]
    margin = round(noise(*plain), 1)
    errors = [error for case in cases if case.bits_per_second for error in case.model_errors()]
    return [
        *(figure for case in cases for figure in case.first_token(margin)),
        *(figure for case in cases for figure in case.exposed()),
        *(figure for case in cases for figure in case.profile()),
        Figure("noise, from plain vLLM's rounds", "%", [margin]),
        *(prefill_cost(cases, link, "ours", "kvrelay's connector", at_most=103) for link in links),
        *(prefill_cost(cases, link, "peer", Peer.name) for link in links),
        Figure("error of the projection's model, over the shaped cases", "%", errors, at_most=5),
    ]


def of(timings, field):
    return [getattr(timing, field) for timing in timings]


def prefill_cost(cases, link, system, connector, **target):
    on_link = [case for case in cases if case.link == link]
    working = [ms for case in on_link for ms in of(getattr(case, system), "prefill")]
    without = [ms for case in on_link for ms in of(case.plain, "prefill")]
    return percent(f"prefill with {connector} / without, {link}", working, without, **target)


class Case:
    """The figures of one link and one length."""

    def __init__(self, timings, link, length):
        self.link, self.length = link, length
        self.plain = timings[Plain.name, SLOW, length]
        self.ours, self.peer = (timings[system.name, link, length] for system in (Relay, Peer))
        self.bits_per_second = LINKS[link] and LINKS[link] * 1e6
        self._row = f"{link}, {length:,} tokens"
        self._wire = wire_ms(length * TOKEN_BYTES, self.bits_per_second) if LINKS[link] else 0

    def first_token(self, margin):
        table, row = "Time to first token", self._row
        plain, ours, peer = (of(t, "first_token") for t in (self.plain, self.ours, self.peer))
        return [
            Figure(f"{row}: {Plain.name}", "ms", plain, table=table),
            Figure(f"{row}: {Relay.name}", "ms", ours, table=table),
            Figure(f"{row}: {Peer.name}", "ms", peer, table=table),
            percent(f"{row}: kvrelay / peer", ours, peer, at_most=100 + margin, table=table),
            percent(
                f"{row}: kvrelay / plain",
                ours,
                plain,
                at_most=105 if self.link == SLOW and self.length >= 1000 else None,
                floor=100 * self._wire / median(plain),
                floor_margin=FLOOR_MARGIN * self._wire / median(plain),
                table=table,
            ),
        ]

    def exposed(self):
        table, row = "Exposed transfer", self._row
        ours, peer = of(self.ours, "exposed"), of(self.peer, "exposed")
        unhidden = max(0, self._wire - median(of(self.plain, "prefill")))
        wire = [Figure(f"{row}: KV on the wire", "ms", [self._wire], table=table)]
        return [
            *(wire if self._wire else []),
            Figure(f"{row}: {Relay.name}", "ms", ours, table=table),
            Figure(f"{row}: {Peer.name}", "ms", peer, table=table),
            percent(
                f"{row}: kvrelay / peer",
                ours,
                peer,
                at_most=2.5 if (self.link, self.length) == (SLOW, 1000) else None,
                floor=100 * unhidden / median(peer),
                floor_margin=FLOOR_MARGIN * self._wire / median(peer),
                table=table,
            ),
        ]

    def profile(self):
        parts = {
            "prefill": of(self.ours, "prefill"),
            "last token again": of(self.ours, "last_token"),
            "hops and waiting for KV": [
                t.first_token - t.prefill - t.last_token for t in self.ours
            ],
            "plain vLLM's hops": [t.first_token - t.prefill for t in self.plain],
        }
        table = "Where kvrelay's time to first token goes"
        return [Figure(f"{self._row}: {part}", "ms", ms, table=table) for part, ms in parts.items()]

    def model_errors(self):
        """The model is told only how long plain vLLM and a decode step take."""
        plain, step = median(of(self.plain, "first_token")), median(of(self.ours, "last_token"))
        model = Prefill(self.length, LAYERS, TOKEN_BYTES, BLOCK, CHUNK, plain, step)
        predictions = (model.pulled_by_layer, self.ours), (model.pulled_afterwards, self.peer)
        return [
            100 * abs(predict(self.bits_per_second) / median(of(timings, "first_token")) - 1)
            for predict, timings in predictions
        ]
