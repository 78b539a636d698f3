"""Scores laid out by method, class and group: as table rows, as CSV and as JSON."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cosodrt.evaluation.metrics import NAMES, Tally, mean

Classes = Mapping[str, Sequence[str]]
"""The groups of each super-class."""


class Row(NamedTuple):
    """One method's mean scores over a group, a super-class or the whole data set."""

    method: str
    level: str
    """What the mean is taken over: "group", "class" or "all"."""
    name: str
    images: int
    scores: dict[str, float]


def score_rows(tallies: Mapping[str, Tally], classes: Classes, per_group: bool) -> list[Row]:
    """Return the rows of the groups, then the classes, then the whole set, with the methods next to each other."""
    means = {method: tally.groups() for method, tally in tallies.items()}
    counts = next(iter(tallies.values())).counts
    parts: list[tuple[str, str, Sequence[str]]] = [
        *(("group", group, [group]) for group in counts if per_group),
        *(("class", name, members) for name, members in classes.items()),
        ("all", "", list(counts)),
    ]
    return [
        Row(method, level, name, sum(counts[g] for g in members), mean(groups[g] for g in members).summary())
        for level, name, members in parts
        for method, groups in means.items()
    ]


def as_table(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Return the column headings, and the text of each row's cells."""
    return ["Method", "Over", "Images", *NAMES.values()], [
        [
            row.method,
            f"{row.level} {row.name}".strip(),
            str(row.images),
            *(f"{value:.4f}" for value in row.scores.values()),
        ]
        for row in rows
    ]


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def as_csv(rows: Sequence[Row]) -> str:
    """Return the rows as CSV text with a line of headings."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["method", "level", "name", "images", *NAMES])
    for row in rows:
        writer.writerow([_as_text(row.method), row.level, _as_text(row.name), row.images, *row.scores.values()])
    return text.getvalue()


def as_json(rows: Sequence[Row]) -> dict[str, Any]:
    """Return an object for JSON. It holds a single method's scores directly, or a list of them under "methods"."""
    methods: dict[str, dict[str, Any]] = {
        row.method: {"method": row.method, "images": row.images, **row.scores, "groups": {}, "classes": {}}
        for row in rows
        if row.level == "all"
    }
    for row in rows:
        if section := {"group": "groups", "class": "classes"}.get(row.level):
            methods[row.method][section][row.name] = {"images": row.images, **row.scores}
    results = list(methods.values())
    return results[0] if len(results) == 1 else {"methods": results}
