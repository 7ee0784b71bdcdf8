import pytest

from kvrelay.v1.admin_pb2 import Attempt
from kvrelay.v1.types_pb2 import ChunkTimeline
from kvrelay_cli.timeline import draw
from tests.cli.samples import chunk, transfer


def test_compute_is_above_the_pulls_and_what_outlasts_it_is_exposed():
    assert draw(transfer().attempts[1], exposed_ms=1000, width=56).plain.splitlines() == [
        "        tokens   1.00 s ──────────────── 4.00 s",
        "compute 0-512    ██████████                       1.00 s",
        "        512-1000           ██████████             1.00 s",
        "pull    0-512     ░░░░░░░░░░░                     1.10 s",
        "        512-1000             ░░░░░░░░▓▓▓▓▓▓▓▓▓▓   1.80 s",
        "                 █ prefill  ░ pull, hidden  ▓ exposed: 1.00 s",
    ]


def test_a_sliver_of_exposed_time_still_shows():
    attempt = Attempt(chunks=[chunk(0, 512, compute=(0, 5000), pull=(100, 5001))])
    assert draw(attempt, exposed_ms=1, width=80).plain.splitlines()[2].count("▓") == 1


def test_an_attempt_that_failed_has_no_exposed_part():
    assert "▓" not in draw(transfer().attempts[1], exposed_ms=0, width=80).plain


def test_many_chunks_share_rows():
    chunks = [chunk(i * 512, i * 512 + 512, (i, i + 1), (i, i + 2)) for i in range(250)]
    lines = draw(Attempt(chunks=chunks), exposed_ms=1, width=80).plain.splitlines()
    assert len(lines) <= 26
    assert "-128000" in lines[-2]
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize("width", [1, 80, 500])
def test_a_chunk_with_no_times_is_still_drawn(width):
    drawing = draw(Attempt(chunks=[ChunkTimeline(end_token=1)]), exposed_ms=0, width=width)
    assert "█" in drawing.plain.splitlines()[1]
