import pytest

from kvrelay_core.timing import Timings, duration, parse_seconds, seconds


@pytest.mark.parametrize("value", [0, 0.001, 2.5, 86400])
def test_seconds_survive_the_wire(value):
    assert seconds(duration(value)) == value


def test_a_lease_outlasts_a_silence_which_outlasts_several_heartbeats():
    timings = Timings.for_silence(2)
    assert 3 * timings.heartbeat_interval < timings.silence_timeout < timings.lease_duration
    assert Timings.from_proto(timings.to_proto()) == timings
    assert Timings.for_silence(Timings().silence_timeout) == Timings()


@pytest.mark.parametrize(
    ("text", "value"),
    [("10", 10), ("1e3", 1000), ("10s", 10), ("1m30s", 90), (" 1H 2M ", 3720), (".5 ms", 0.0005)],
)
def test_a_duration_is_read_as_people_type_it(text, value):
    assert parse_seconds(text) == value


@pytest.mark.parametrize("text", ["", "s", "-1", "nan", "1m30", "10 minutes"])
def test_anything_else_is_no_duration(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_seconds(text)
