import pytest

from kvrelay_core.timing import Timings, duration, seconds


@pytest.mark.parametrize("value", [0, 0.001, 2.5, 86400])
def test_seconds_survive_the_wire(value):
    assert seconds(duration(value)) == value


def test_a_lease_outlasts_a_silence_which_outlasts_several_heartbeats():
    timings = Timings.for_silence(2)
    assert 3 * timings.heartbeat_interval < timings.silence_timeout < timings.lease_duration
    assert Timings.from_proto(timings.to_proto()) == timings
    assert Timings.for_silence(Timings().silence_timeout) == Timings()
