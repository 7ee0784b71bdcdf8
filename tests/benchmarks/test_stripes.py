"""The simulation of stripes, where its answer is known, and beside the planner's forecast."""

import pytest

from benchmarks.stripes.simulation import Deployment, first_token
from kvrelay_controlplane.planning.stripe_times import Station, cut, forecast
from kvrelay_core.step_times import StepTimes

LAYERS, TOKEN_BYTES, BLOCK, STEP, TOKENS = 20, 1000, 16, 1024, 8192
FLAT = Deployment(StepTimes(per_token=1e-3), LAYERS, TOKEN_BYTES, BLOCK, STEP, last_token=0)


@pytest.mark.parametrize("engines", [1, 2, 4, 8])
def test_on_a_free_link_only_filling_the_ring_is_lost(engines):
    filling = (engines - 1) * STEP / 1000 / LAYERS
    assert first_token(FLAT, TOKENS, engines, 1e15) == pytest.approx(
        TOKENS / 1000 / engines + filling, abs=0.02
    )


def test_a_slow_shared_link_must_carry_each_stripe_to_the_next_engine_too():
    wire = 8 * TOKEN_BYTES * (2 * TOKENS - STEP) / 1e6
    assert first_token(FLAT, TOKENS, 2, 1e6, shared_link=True) == pytest.approx(wire, rel=0.02)


@pytest.mark.parametrize("engines", [2, 4])
def test_the_planner_forecasts_what_is_simulated(engines):
    times, bits_per_second = StepTimes(per_token=1e-3, per_pair=2e-7), 1e9
    spans = [it.span(TOKENS, BLOCK) for it in cut(TOKENS, engines, STEP, BLOCK)]
    ring = [Station(times, 0, 8 * TOKEN_BYTES / bits_per_second)] * engines
    deployment = Deployment(times, LAYERS, TOKEN_BYTES, BLOCK, STEP, last_token=0)
    assert forecast(ring, spans, LAYERS, STEP).seconds == pytest.approx(
        first_token(deployment, TOKENS, engines, bits_per_second), rel=0.02
    )
