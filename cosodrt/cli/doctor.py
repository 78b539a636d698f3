"""The `cosodrt doctor` command."""

import dataclasses
from typing import Annotated

import typer
from typer import Option

from cosodrt.cli import console, options

_CHECKS = "Checks"


def doctor(
    timeout: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="How long a library may take to load.", rich_help_panel=_CHECKS)
    ] = 60,
    as_json: options.Json = False,
) -> None:
    """Check the GPU, the libraries and the cache.

    It says how to mend each problem that it finds, and exits with 1 if there is one.
    """
    from cosodrt.doctor.findings import judge
    from cosodrt.doctor.machine import examine

    with console.progress("Examining", None):
        findings = judge(examine(timeout))
    problems = [finding for finding in findings if finding.fix]
    if as_json:
        console.print_json({"ok": not problems, "findings": list(map(dataclasses.asdict, findings))})
    else:
        rows = ((one.topic, "PROBLEM" if one.fix else "ok", one.detail) for one in findings)
        console.print_table(("check", "status", "found"), rows)
        print("\nTo mend these, in the cosodrt checkout:" if problems else "\nNo problems found.")
        for fix in dict.fromkeys(problem.fix for problem in problems):
            print(f"  # {', '.join(dict.fromkeys(one.topic for one in problems if one.fix == fix))}")
            print(console.printable(f"  {fix}"))
    if problems:
        raise typer.Exit(1)
