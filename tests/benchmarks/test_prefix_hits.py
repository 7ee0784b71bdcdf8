"""The trace benchmark's parts, and the real policy on a short trace."""

import pytest

from benchmarks.prefix_hits import trace
from benchmarks.prefix_hits.fleet import Cache, Fleet, PairedFleet
from benchmarks.prefix_hits.trace import Prompt


def test_the_cache_evicts_the_oldest_prompt_from_its_end():
    cache, first = Cache(4), Prompt(0, 1536, [1, 2, 3])
    assert cache.use(first) == (0, [])
    assert cache.use(Prompt(0, 1536, [1, 4, 5])) == (1, [3])
    assert cache.use(first) == (2, [5])


@pytest.mark.parametrize("line", ["[]", '{"timestamp": 0, "input_length": 513, "hash_ids": [1]}'])
def test_a_bad_trace_is_refused_by_line(tmp_path, line):
    (path := tmp_path / "trace.jsonl").write_text(line)
    with pytest.raises(ValueError, match=r"line 1: .*hash_ids"):
        trace.read(path)


@pytest.mark.slow
def test_the_policy_finds_nearly_all_that_one_cache_would():
    prompts, pooled = trace.synthesize(seconds=200), Cache(10**6)
    ideal = sum(pooled.use(prompt)[0] for prompt in prompts)
    ours, in_turn = (
        sum(engine.found for engine in fleet.replay(prompts).engines.values())
        for fleet in (PairedFleet(), Fleet())
    )
    assert in_turn < 0.5 * ideal < 0.95 * ideal < ours <= ideal
