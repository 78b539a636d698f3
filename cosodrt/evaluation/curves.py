"""Plotting precision-recall and F-measure curves."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from cosodrt.errors import InputError
from cosodrt.evaluation.metrics import Scores
from cosodrt.io.ownership import Claim
from cosodrt.system import extras

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
_DASHES = ("-", "--", ":", "-.")


def check_drawable(path: Path, claim: Claim) -> None:
    """Raise an error if the plot could not be saved to `path`. Call it before any time goes into scoring."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"Cannot draw curves as {path}; expected a name ending in {', '.join(_SUFFIXES)}.")
    extras.require("matplotlib", "plots", "Drawing curves")
    claim.check_file(path)


def draw_curves(methods: Mapping[str, Scores]) -> "Figure":
    """Return a figure with each method's precision-recall curve on the left and its F-measure curve on the right."""
    figure = extras.require("matplotlib.figure", "plots", "Drawing curves").Figure(
        figsize=(10, 4.4 + 0.25 * len(methods)), layout="constrained"
    )
    left, right = figure.subplots(1, 2)
    for index, scores in enumerate(methods.values()):
        style = {"color": f"C{index % 10}", "linestyle": _DASHES[index // 10 % len(_DASHES)]}
        left.plot(scores.recall, scores.precision, **style)
        right.plot(scores.f, **style)
    left.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.01))
    right.set(xlabel="Threshold", ylabel="F-measure", xlim=(0, 255), ylim=(0, 1.01))
    for axes in (left, right):
        axes.grid(alpha=0.3)
    # Names are set afterwards, or matplotlib would hide those with a leading _ and typeset those with $.
    legend = figure.legend(right.lines, ["."] * len(methods), loc="outside lower center", frameon=False)
    for label, (name, scores) in zip(legend.get_texts(), methods.items(), strict=True):
        label.set(text=f"{name} (max F {scores.max_f:.3f})", parse_math=False, usetex=False)
    return figure


def save_curves(methods: Mapping[str, Scores], path: Path, claim: Claim) -> None:
    """Plot the methods' curves, and save them as PNG, SVG or PDF. `claim` decides whether a file may be replaced."""
    check_drawable(path, claim)
    picture, metadata = io.BytesIO(), {"Creator": claim.stamp(path.name)}
    draw_curves(methods).savefig(picture, format=path.suffix.lower()[1:], dpi=150, metadata=metadata)
    claim.write_file(path, picture.getvalue())
