"""Today's gateway and control plane beside the released commit's, in turns within one run.

Only the control planes and the sidecars under test run the released code. The engines and the load
generators are today's for both. Each ratio's target is "no worse": 100%, plus or minus the noise
that this run measured between one version's own rounds.
"""

import os
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import uvloop

from benchmarks import control_plane
from benchmarks.figures import Figure, noise, percent
from benchmarks.gateway import Contender, assert_completed, instant_fleet
from tests.project.tools import ROOT
from tests.released import importing, released_env

GATEWAY_STARTS, GATEWAY_ROUNDS = 3, 4
"""A process can be lucky for its whole life, so the rounds are spread over several starts."""
CONTROL_PLANE_STARTS, CONTROL_PLANE_SECONDS, INSTANCES = 6, 1.6, 1000

LATENCY, PER_CORE = "latency added by the gateway", "requests per core, both sidecars"
RATE, CPU = "whole transfers", "control plane's CPU per transfer"
P99 = "p99 pairing at half the rate reached"
UNITS = {LATENCY: "ms", PER_CORE: "/s", RATE: "/s", P99: "ms", CPU: "µs"}
HIGHER_IS_BETTER = {PER_CORE, RATE}


def run(logs):
    samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        try:
            versions = {"released": released_env(Path(folder)), "today": importing(ROOT)}
        except pytest.skip.Exception as reason:
            raise RuntimeError(reason.msg) from None
        for measure in (_gateways, _control_planes):
            for name, version, value in measure(versions, logs):
                samples[name, version].append(value)
    return [
        figure
        for name in UNITS
        for figure in compare(name, samples[name, "today"], samples[name, "released"])
    ]


def compare(name, today, released):
    """One row of the table: both versions' samples, and their ratio with its target."""
    allowed = round(noise(today, released), 1)
    target = {"at_least": 100 - allowed} if name in HIGHER_IS_BETTER else {"at_most": 100 + allowed}
    return [
        Figure(f"{name}: released", UNITS[name], released, table="figure"),
        Figure(f"{name}: today", UNITS[name], today, table="figure"),
        percent(f"{name}: today / released", today, released, table="figure", **target),
    ]


def _in_turns(versions, number):
    """The order flips each round, so that a drift of the machine favours neither version."""
    return sorted(versions, reverse=bool(number % 2))


def _folder(logs, name):
    (folder := logs / name).mkdir()
    return folder


def _gateways(versions, logs):
    for start in range(GATEWAY_STARTS):
        with ExitStack() as stack:
            fleets, gateways, engines = {}, {}, {}
            for version in _in_turns(versions, start):
                folder = _folder(logs, f"gateway-{version}-{start}")
                fleet, urls = instant_fleet(stack, folder, versions[version])
                fleets[version], engines[version] = fleet, Contender(urls[1])
                gateways[version] = Contender(fleet["decode-0"].url, fleet.instances.values())
            for number in range(GATEWAY_ROUNDS):
                for version in _in_turns(versions, number):
                    gateway = gateways[version]
                    yield PER_CORE, version, gateway.requests_per_core()[0]
                    yield LATENCY, version, gateway.latency() - engines[version].latency()
            for version, gateway in gateways.items():
                assert gateway.paired == gateway.requests
                assert_completed(fleets[version], gateway.requests)


def _control_planes(versions, logs):
    """One at a time, because each takes a whole core and its generator takes the other."""
    for start in range(CONTROL_PLANE_STARTS):
        for version in _in_turns(versions, start):
            folder = _folder(logs, f"control-{version}-{start}")
            # The control plane inherits these variables. The generator is already imported.
            with mock.patch.dict(os.environ, versions[version]):
                results = uvloop.run(
                    control_plane.measure(
                        folder, INSTANCES, rounds=1, seconds=CONTROL_PLANE_SECONDS
                    )
                )
            yield RATE, version, results.rates[0]
            yield P99, version, results.own_p99_ms[0]
            yield CPU, version, results.cpu_us[0]
