"""Figures, their verdicts, and their way into JSON and the docs."""

import random

import pytest

import benchmarks.publish
from benchmarks.figures import Figure, noise, percent
from benchmarks.gains import gains
from benchmarks.results import Result
from benchmarks.tables import cell, fill, markdown, number, verdict


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ({}, ""),
        ({"at_most": 2}, "at most 2 ms: met"),
        ({"at_most": 2, "every_sample": True}, "at most 2 ms: **missed**"),
        ({"at_least": 2.5}, "at least 2.5 ms: **missed**"),
        ({"at_most": 1, "floor": 1}, "at most 1 ms: **missed**"),
        ({"at_most": 1, "floor": 1.5}, "at most 1 ms: **missed**, and the floor is 1.5 ms"),
    ],
)
def test_verdicts(target, expected):
    assert verdict(Figure("time", "ms", [1, 2, 9], **target)) == expected


def test_a_ratio_compares_each_round_with_itself():
    assert percent("share", [1, 30, 8], [10, 60, 8]).samples == [10, 50, 100]


def test_equal_systems_differ_by_more_than_the_noise_about_once_in_twenty_runs():
    rng = random.Random(0)

    def rounds(ms):
        return [rng.gauss(ms, ms / 50) for _ in range(5)]

    margin = noise(*(rounds(ms) for ms in range(100, 1000)))
    ratios = [percent("", rounds(100), rounds(100)).median for _ in range(2000)]
    assert 0.02 < sum(abs(ratio - 100) > margin for ratio in ratios) / len(ratios) < 0.07


@pytest.mark.parametrize(
    ("value", "text"), [(0.01234, "0.0123"), (24.06, "24.1"), (99.97, "100"), (1894.2, "1,894")]
)
def test_numbers_have_three_digits_and_no_exponent(value, text):
    assert number(value) == text


def test_figures_of_one_table_make_a_grid_and_the_others_a_list():
    figures = [
        Figure("slow: ours", "ms", [1, 2, 4], table="Times"),
        Figure("slow: ratio", "%", [50], at_most=60, table="Times"),
        Figure("fast: ratio", "%", [70], table="Times"),
        Figure("memory: peak", "MiB", [3, 3]),
    ]
    assert markdown(figures).splitlines() == [
        "| Times | ours | ratio |",
        "| --- | --- | --- |",
        "| slow | 2 ms (1 to 4) | 50%; at most 60%: met |",
        "| fast |  | 70% |",
        "",
        "|  | median (range) | samples | target |",
        "| --- | --- | --- | --- |",
        "| memory: peak | 3 MiB | 2 |  |",
    ]


def test_filling_a_page_changes_only_the_slots_with_results():
    page = "a\n<!-- figures: x -->\nold\n<!-- end -->\nb\n<!-- figures: y -->\nkept\n<!-- end -->\n"
    filled = fill(page, {"x": "new\n"})
    assert filled == page.replace("old\n", "\nnew\n\n") == fill(filled, {"x": "new\n"})
    with pytest.raises(ValueError, match="for z"):
        fill(page, {"z": ""})


def test_a_published_figure_can_be_read_back():
    figures = [Figure("a: x", "ms", [1200], table="grid"), Figure("a", "times", [1, 2, 3])]
    page = fill("<!-- figures: it -->\n<!-- end -->", {"it": markdown(figures)})
    assert cell(page, "it", "a", "x") == "1,200 ms"
    assert cell(page, "it", "a", "median (range)") == "2 times (1 to 3)"


def test_the_page_has_every_figure_of_the_readmes_plot():
    assert all(0.1 < ratio < 100 for ratio in gains(benchmarks.publish.PAGE.read_text()).values())


def test_a_result_survives_json_and_names_its_machine(tmp_path):
    result = Result.of_this_machine([Figure("a: b", "ms", [1, 2], 3, floor=1, table="T")], 7)
    result.write(tmp_path / "result.json")
    assert Result.read(tmp_path / "result.json") == result
    assert result.machine["cores"] > 0 and {"python", "kvrelay"} <= result.versions.keys()


def test_a_table_from_another_machine_says_so_until_all_come_from_it(monkeypatch):
    monkeypatch.setattr(benchmarks.publish, "BENCHMARKS", ["a", "b"])
    slots = [
        f"<!-- figures: {name} -->\nold {name}\n<!-- end -->\n" for name in ("machine", "a", "b")
    ]
    result = Result.of_this_machine([Figure("x", "s", [1])], 1)
    here = benchmarks.publish.describe(result)

    page = benchmarks.publish.rewritten("".join(slots), {"a": result})
    assert page.startswith(slots[0]) and page.endswith(slots[2]) and page.count(here) == 1
    page = benchmarks.publish.rewritten(page, {"a": result, "b": result})
    assert page.count(here) == 1 and page.index(here) < page.index("figures: a")
