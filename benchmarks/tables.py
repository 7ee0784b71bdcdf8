"""Figures as Markdown tables, for the terminal and for docs/benchmarks.md."""

import re
from collections import defaultdict

_SLOT = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def markdown(figures):
    tables = defaultdict(list)
    for figure in figures:
        tables[figure.table].append(figure)
    return "\n".join(_grid(title, its) if title else _list(its) for title, its in tables.items())


def fill(page, texts):
    """Put each text in the page's slot of the same name. Other slots keep what they have."""
    if homeless := texts.keys() - {slot[2] for slot in _SLOT.finditer(page)}:
        raise ValueError(
            f"the page has no <!-- figures: NAME --> for {', '.join(sorted(homeless))}"
        )

    def filled(slot):
        return f"{slot[1]}\n{texts[slot[2]]}\n{slot[3]}" if slot[2] in texts else slot[0]

    return _SLOT.sub(filled, page)


def cell(page, slot, row, column):
    """The text in the first of a slot's tables that has this row and this column."""
    text = next(found[0] for found in _SLOT.finditer(page) if found[2] == slot)
    for table in text.split("\n\n"):
        header, *rows = (re.split(r" ?\| ?", line)[1:-1] for line in table.splitlines() or [""])
        for cells in rows:
            if column in header and cells[:1] == [row]:
                return cells[header.index(column)]
    raise KeyError(f"{slot} has no figure for {row}: {column}")


def number(value):
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def amount(value, unit):
    return f"{number(value)}{'' if unit.startswith('%') else ' '}{unit}".strip()


def summary(figure):
    low, high = number(min(figure.samples)), number(max(figure.samples))
    return amount(figure.median, figure.unit) + ("" if low == high else f" ({low} to {high})")


def target(figure):
    if figure.at_most is not None:
        return f"at most {amount(figure.at_most, figure.unit)}"
    return "" if figure.at_least is None else f"at least {amount(figure.at_least, figure.unit)}"


def verdict(figure):
    if not (goal := target(figure)):
        return ""
    if figure.met:
        return f"{goal}: met"
    why = "" if figure.within_reach else f", and the floor is {amount(figure.floor, figure.unit)}"
    return f"{goal}: **missed**{why}"


def _list(figures):
    rows = [[f.name, summary(f), str(len(f.samples)), verdict(f)] for f in figures]
    return _table(["", "median (range)", "samples", "target"], rows)


def _grid(title, figures):
    rows, columns = defaultdict(dict), {}
    for figure in figures:
        row, _, column = figure.name.rpartition(": ")
        rows[row][column] = "; ".join(filter(None, (summary(figure), verdict(figure))))
        columns[column] = None
    cells = [[row, *(its.get(column, "") for column in columns)] for row, its in rows.items()]
    return _table([title, *columns], cells)


def _table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
