import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_experts.attention.split import micro_batches, rank_shares


@pytest.mark.parametrize(
    ("tokens", "count", "request_starts", "sizes"),
    [
        (10, 1, None, [10]),
        (10, 3, None, [3, 3, 4]),
        (2, 4, None, [1, 1]),
        (0, 2, None, []),
        (10, 3, [0, 10], [10]),
        (10, 2, [], [10]),
        (4, 2, [0, 1, 2, 3, 4], [2, 2]),
        (103, 2, [0, 1, 2, 3, 103], [3, 100]),
        (100, 4, [0, 40, 100], [40, 60]),
    ],
)
def test_micro_batches_are_as_even_as_the_mode_allows(tokens, count, request_starts, sizes):
    assert [len(run) for run in micro_batches(tokens, count, request_starts)] == sizes


@settings(max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 9), max_size=6), st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_the_ranks_send_every_row_once(lengths, count, ranks, by_request):
    starts = [sum(lengths[:index]) for index in range(len(lengths) + 1)]
    runs = micro_batches(sum(lengths), count, starts if by_request else None)
    sent = [rank_shares(runs, rank, ranks) for rank in range(ranks)]
    assert sorted(row for own in sent for run in own for row in run) == list(range(sum(lengths)))
    assert all(len(own) <= count and all(own) for own in sent)
    assert not by_request or {run.start for run in runs} <= set(starts)
