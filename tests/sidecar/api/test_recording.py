"""The gateway's half of a replay. tests/engines/agents has it together with the engine's half."""

import pytest

from kvrelay_core.replay import mark
from kvrelay_sidecar.api import recording as module
from kvrelay_sidecar.api.recording import Recording
from kvrelay_sidecar.api.transcript import Inexact
from tests.sidecar.fake_engine import DONE, event


def stream(engine, words="abc"):
    """The events of an engine that mints ids of its own. The text quotes one, too."""
    item = f"item-{engine}"
    return [
        event({"id": item, "created_at": engine}, "added"),
        *(event({"item_id": item, "delta": f'{word} "id":"item-2"'}, "delta") for word in words),
        event({"call_id": f"call-{engine}", "id": item}, "done"),
    ]


def recorded(events):
    recording = Recording()
    arrived = mark("step", "one") + b": keep-alive\n\n" + mark("step", "two") + b"".join(events)
    assert recording.take(arrived) == b": keep-alive\n\n" + b"".join(events)
    return recording


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("sent", range(1, 5))
def test_the_client_gets_each_event_once_with_the_ids_that_it_knows(sent, together):
    recording = recorded(stream(1)[:sent])
    assert recording.replay().steps == "one two"
    chunks = [b"".join(stream(2))] if together else stream(2)
    rest = b"".join(map(recording.take, chunks))
    assert rest == b"".join(stream(1)[sent:]).replace(b"call-1", b"call-2")


def test_a_replay_that_breaks_is_replayed_in_turn():
    recording = recorded(stream(1)[:2])
    recording.replay()
    assert recording.take(stream(2)[0]) == b""
    recording.replay()
    assert recording.take(mark("step", "three") + b"".join(stream(3)[:3])) == stream(1)[2]
    assert recording.replay().steps == "one two three"
    assert recording.take(b"".join(stream(4)[:4])) == stream(1)[3]


@pytest.mark.parametrize("other", [stream(2, "xbc"), [stream(2)[0], DONE]])
def test_an_engine_that_writes_other_events_is_not_believed(other):
    recording = recorded(stream(1)[:3])
    recording.replay()
    with pytest.raises(Inexact):
        recording.take(b"".join(other))


def test_an_obstacle_is_the_engines_word_or_the_recordings_size(monkeypatch):
    recording = Recording()
    recording.take(mark("cannot", "seed"))
    assert recording.obstacle == "seed"
    monkeypatch.setattr(module, "MAX_RECORDING_BYTES", 5)
    recording = recorded([])
    assert "over 5 bytes" in recording.obstacle and not recording.steps
