"""A sidecar's part in objectives: timing its engine, and timing its clients' streams."""

import pytest

from kvrelay.v1.cluster_pb2 import Pairing, RequestFinished
from kvrelay.v1.types_pb2 import FEATURE_PACING, StepTimes
from kvrelay_sidecar.cluster.directory import READY
from kvrelay_sidecar.gateway.latency import Latency
from tests.sidecar.rig import OPENING, STREAM, until


@pytest.mark.parametrize("fault", ["hang", "cut"])
async def test_an_engine_is_timed_before_it_is_ready_and_serves_even_if_that_fails(rig, fault):
    await rig.start()
    d = await rig.add("d", attach=False)
    d.engine.fail(fault)
    rig.attach(d, features=[FEATURE_PACING])
    await until(lambda: d.engine.seen)
    d.connector.report(step_times=StepTimes(fixed=0.5))
    if fault == "hang":
        assert (d.status.state != READY, d.status.detail) == (
            True,
            "the engine is being timed, and given its adapters",
        )
        d.engine.resume.set()
    await rig.all_ready()
    await until(lambda: any(it.step_times.fixed == 0.5 for it in rig.control.got("report")))


async def test_the_engine_is_named_the_request_only_if_its_progress_is_wanted(rig):
    (d,) = await rig.start("d")
    for wanted in (False, True):
        rig.control.answer = lambda ask, wanted=wanted: Pairing(
            request_id=ask.request_id, decode="d", local_reason="paced", reports_progress=wanted
        )
        await d.post(STREAM | {"prompt": "Tell me? " * 100})
        named = d.engine.seen[-1].body["kv_transfer_params"]["kvrelay_prefix"].get("request_id")
        assert named == (rig.control.got("pair")[-1].request_id if wanted else None)


async def test_a_continued_stream_and_a_lists_later_prompts_are_committed(rig):
    d, _ = await rig.start("d", "d2")
    await d.post({"prompt": ["Tell me?"] * 3})
    assert sorted(ask.committed for ask in rig.control.got("pair")) == [False, True, True]
    for node in rig.nodes.values():
        node.engine.fail("cut", after=12)
    assert (await d.post(STREAM)).text == OPENING
    assert [ask.committed for ask in rig.control.got("pair")[3:]] == [False, True]


async def test_the_control_plane_hears_how_a_stream_went(rig):
    (d,) = await rig.start("d")
    await d.post(STREAM)
    (finished,) = await until(lambda: rig.control.got("request_finished"))
    assert finished.first_token > 0 and finished.tokens > 0


@pytest.mark.parametrize(("stalls", "gap"), [(2, 0.25), (3, 4)])
def test_a_streams_gap_is_its_95th_percentile(stalls, gap):
    latency, now, finished = Latency(0), 0, RequestFinished()
    for wait in (8, *[4] * stalls, *[0.25] * (40 - stalls)):
        latency.note_tokens(now := now + wait)
    latency.fill(finished)
    assert (finished.first_token, finished.token_gap, finished.tokens) == (8, gap, 41)
