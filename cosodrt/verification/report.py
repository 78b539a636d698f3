"""Findings as one web page that loads nothing and runs nothing."""

import base64
import html
from collections.abc import Iterable

import numpy as np

from cosodrt.images import encode_png
from cosodrt.verification.findings import Case, Findings, Table

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
#verdict { padding: .7rem 1rem; border-left: .4rem solid; font-weight: 600 }
#verdict.pass { background: #e6f4e8; border-color: #1c7a33 }
#verdict.fail, tr.fail { background: #fde8e6; border-color: #b3261e }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem .7rem; border-bottom: 1px solid #ddd; white-space: nowrap }
#stages td:last-child { white-space: normal; min-width: 14rem }
h3 { font-size: 1rem; margin: 1.4rem 0 .4rem }
.pictures { display: grid; grid-template-columns: repeat(auto-fit, minmax(9rem, 1fr)); gap: .6rem }
figure { margin: 0 }
img { display: block; max-width: 100%; outline: 1px solid #ccc }
figcaption { color: #555; font-size: .85rem }
"""


def _text(tag: str, text: object, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{html.escape(str(text))}</{tag}>"


def _row(tag: str, cells: Iterable[str], failed: bool = False) -> str:
    return ('<tr class="fail">' if failed else "<tr>") + "".join(_text(tag, cell) for cell in cells) + "</tr>"


def _table(name: str, table: Table) -> str:
    header, rows = table
    body = "".join(_row("td", row, "FAIL" in row) for row in rows)
    return f'<div class="scroll"><table id="{name}">{_row("th", header)}{body}</table></div>'


def _figure(pixels: np.ndarray, caption: str) -> str:
    data = base64.b64encode(encode_png(pixels)).decode()
    return f'<figure><img alt="{caption}" src="data:image/png;base64,{data}">{_text("figcaption", caption)}</figure>'


def _case(name: str, case: Case) -> str:
    gain = min(255 // max(int(case.difference.max()), 1), 32)
    figures = (
        _figure(case.image, "Input"),
        _figure(case.reference, "Reference"),
        _figure(case.result, "Result"),
        _figure(case.difference * np.uint8(gain), f"Difference × {gain}"),
    )
    return f'<section>{_text("h3", name)}<div class="pictures">{"".join(figures)}</div></section>'


def page(findings: Findings, running: str, stamp: str) -> bytes:
    """Return the HTML report. `running` says what was verified, and `stamp` records the inputs of the run."""
    outcome = "fail" if findings.divergence else "pass"
    title = f"Verification of {findings.summary['model']}"
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta name="generator" content="{html.escape(stamp)}">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        _text("title", title),
        f"<style>{_STYLE}</style>",
        _text("h1", title),
        _text("p", findings.verdict(), f' id="verdict" class="{outcome}"'),
        _text("p", f"{running}. Reference: {findings.reference}. Images: {findings.images}."),
        "<h2>Stages</h2>",
        _table("stages", findings.stage_table()),
        *(_text("p", note) for note in findings.notes),
        *(("<h2>Metrics</h2>", _table("metrics", findings.metric_table())) if findings.metrics else ()),
        "<h2>Worst cases</h2>",
        *(_case(name, case) for name, case in findings.cases.items()),
        "</html>\n",
    ]
    return "\n".join(parts).encode(errors="backslashreplace")
