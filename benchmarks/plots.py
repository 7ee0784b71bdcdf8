"""The headline results as pictures. Bars are medians, and whiskers span all the samples."""

import io
from collections import defaultdict

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL import Image

from benchmarks import projection
from benchmarks.goodput import report
from benchmarks.goodput.cells import GAPS, MIXES
from benchmarks.tables import number

_OURS, _PEER, _GREYS = "#0072b2", "#e69f00", ("#8c8c8c", "#c8c8c8")
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.ymargin": 0.1,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def draw(results, folder):
    """Draw whatever `results`, by benchmark, has the figures for."""
    folder.mkdir(exist_ok=True)
    figures = {name: result.figures for name, result in results.items()}
    with rc_context(_STYLE):
        if figures.keys() & {"first_token", "first_token_avx2"}:
            _save(_first_token(figures), folder / "first-token.png")
        if "token_gaps" in figures:
            _save(_token_gaps(figures["token_gaps"]), folder / "token-gaps.png")
        if "goodput" in figures:
            _save(_goodput(figures["goodput"]), folder / "goodput.png")
        if "projection" in figures:
            _save(_projection(), folder / "projection.png")


def draw_gains(gains, path):
    ordered = dict(sorted(gains.items(), key=lambda case: case[1]))
    ratios = np.array([*ordered.values()])
    with rc_context(_STYLE):
        plot = Figure((8, 2.9))
        axes = plot.subplots()
        colours = np.where(ratios >= 1, _OURS, _PEER)
        bars = axes.barh([*ordered], ratios - 1, left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.2g}" for ratio in ratios], padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlim=(min(ratios) / 1.6, 1.4 * max(ratios)), ymargin=0.02)
        axes.set_xticks([0.2, 0.5, 1, 2, 5, 10], ["0.2", "0.5", "1", "2", "5", "10"])
        axes.minorticks_off()
        axes.set_title("times better than plain vLLM, on two CPU cores")
        _save(plot, path)


def _first_token(figures):
    panels = defaultdict(dict)
    for name, kernels in (("first_token_avx2", ", engines held to AVX2"), ("first_token", "")):
        for row, cells in _grid(figures.get(name, []), "Time to first token").items():
            link, _, length = row.partition(", ")
            panels[link + kernels][length.removesuffix(" tokens")] = cells
    colours = {"plain vLLM": _GREYS[0], "kvrelay": _OURS, "NixlConnector": _PEER}
    plot = Figure((11, 3.6))
    (row,) = plot.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (title, lengths) in zip(row, panels.items(), strict=True):
        for offset, (system, colour) in enumerate(colours.items(), -1):
            places = np.arange(len(lengths)) + 0.3 * offset
            its = [cells[system] for cells in lengths.values()]
            _bars(axes, places, its, colour, system, scale=1000, width=0.3, label="{:.1f}".format)
        axes.set_xticks(range(len(lengths)), lengths)
        axes.set(title=title, xlabel="prompt tokens")
    row[0].set_ylabel("seconds")
    plot.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    plot.suptitle("Time to first token: SmolLM2 on CPU cores. Plain vLLM transfers nothing.")
    return plot


def _token_gaps(figures):
    rows = _grid(figures, "Under load")
    shown = ("p99 gap between tokens", "median time to first token", "output throughput")
    plot = Figure((9, 3.2))
    for axes, measure in zip(plot.subplots(1, len(shown)), shown, strict=True):
        bars = zip(rows[measure].items(), (_OURS, *_GREYS), strict=True)
        for place, ((system, figure), colour) in enumerate(bars):
            _bars(axes, [place], [figure], colour, system)
        better = "higher" if "throughput" in measure else "lower"
        axes.set(title=f"{measure}\n({better} is better)", ylabel=figure.unit, xticks=[])
    plot.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    plot.suptitle("While long prompts arrive, on the same two cores")
    return plot


def _goodput(figures):
    plot = Figure((9, 3.2))
    for axes, mix in zip(plot.subplots(1, len(MIXES)), MIXES, strict=True):
        for system, colour in ((report.OURS, _OURS), (report.REPLICAS, _GREYS[0])):
            its = _grid(figures, f"{report.RATES}, {system}")[mix].values()
            low, median, high = np.array(
                [(min(f.samples), f.median, max(f.samples)) for f in its]
            ).T
            style = {"color": colour, "label": system, "marker": "o"}
            axes.errorbar([*GAPS.values()], median, [median - low, high - median], **style)
        axes.set(title=mix, xscale="log", xlabel="token gap objective, in decode steps", ylim=0)
        axes.set_xticks(list(GAPS.values()), map(str, GAPS.values()))
        axes.minorticks_off()
    plot.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    plot.supylabel("requests a second", size=9)
    plot.suptitle("Goodput on the same two cores (higher is better)")
    return plot


def _projection():
    plot = Figure((8, 3.8))
    axes, speeds = plot.subplots(), np.geomspace(5e9, 4000e9, 200)
    for (name, prefill), colour in zip(
        projection.DEPLOYMENTS.items(), (_OURS, _PEER, "#009e73"), strict=True
    ):
        for state, busy in projection.DECODE_ENGINES.items():
            savings = [projection.saving(prefill, speed, busy) for speed in speeds]
            style = "-" if busy else ":"
            axes.semilogx(speeds, savings, style, color=colour, label=f"{name}, {state} decode")
    names = [link.replace("/s ", "/s\n") for link in projection.LINKS]
    axes.set_xticks(list(projection.LINKS.values()), names, fontsize=8)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.set(ylabel="time to first token saved, %", ylim=(0, None))
    axes.set_title(
        "SIMULATION, not measured: pulling by layer against pulling after the prefill\n"
        f"{projection.TOKENS:,}-token prompts, with assumed GPU speeds"
    )
    axes.legend(fontsize=8)
    return plot


def _grid(figures, table):
    rows = defaultdict(dict)
    for figure in figures:
        if figure.table == table:
            row, _, column = figure.name.rpartition(": ")
            rows[row][column] = figure
    return rows


def _bars(axes, places, figures, colour, name, scale=1, width=0.8, label=number):
    low, median, high = np.array([(min(f.samples), f.median, max(f.samples)) for f in figures]).T
    whiskers = np.array([median - low, high - median]) / scale
    style = {"color": colour, "label": name, "error_kw": {"linewidth": 0.8}}
    bars = axes.bar(places, median / scale, width, yerr=whiskers, **style)
    axes.bar_label(bars, [label(value) for value in median / scale], padding=1, fontsize=8)


def _save(plot, path):
    """With a palette, the file is a third of the size."""
    plot.savefig(picture := io.BytesIO(), format="png", dpi=120)
    palette = Image.open(picture).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE)
    palette.save(path, optimize=True)
