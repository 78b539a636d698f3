"""Check cosodrt on a GPU, step by step, and write one report with every log."""

import argparse
import os
import signal
import sys
from pathlib import Path

from gpu_check import CHECKOUT, kit, running
from gpu_check.steps import all_steps
from gpu_check.workspace import Workspace

_CORES_FOR_A_STEP = 4


def _path(text: str) -> Path:
    return Path(text).absolute()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tools/gpu-check", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    pack = commands.add_parser("pack", help="write a kit for a machine that has no network")
    pack.add_argument("folder", type=_path, metavar="DIR")
    pack.add_argument("--python", default="python3.12", help="a Python like that machine's (default: %(default)s)")
    pack.add_argument("--only", choices=kit.ARCHIVES, help="write just this archive")
    run = commands.add_parser("run", help="run steps, and write the report")
    run.add_argument("steps", nargs="*", metavar="STEP", help="names, patterns or 'all' (default: the first pass)")
    run.add_argument("--list", action="store_true", help="only list the steps that would run")
    run.add_argument("--kit", type=_path, metavar="DIR", help="a folder from pack; it is unpacked once")
    run.add_argument("--work", type=_path, default=CHECKOUT / "build" / "gpu-check", metavar="DIR")
    run.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the check")
    run.add_argument("--jobs", type=int, default=(os.cpu_count() or 1) // _CORES_FOR_A_STEP, help="steps at once")
    run.add_argument("--time-scale", type=float, default=1, metavar="X", help="multiplies every time limit")
    for command in (pack, run):
        command.add_argument("--data", type=_path, metavar="DIR", help="golden maps in golden/, labelled sets in data/")
    return parser


def main() -> int:
    options = _parser().parse_args()
    if options.command == "pack":
        sys.path.insert(0, str(CHECKOUT))
        kit.pack(options.folder, options.python, options.data, [options.only] if options.only else list(kit.ARCHIVES))
        return 0

    space = Workspace(options.work, options.device, options.data)
    if options.kit:
        kit.unpack(options.kit, space.kit)
    steps = all_steps(space)
    chosen = running.choose(steps, options.steps, space)
    if options.list:
        print(*(step.name for step in chosen), sep="\n")
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the report is still written
    try:
        passed = running.Runner(space, max(options.jobs, 1), options.time_scale).run(chosen)
    except KeyboardInterrupt:
        passed = False
    running.write_report(space, steps, report := space.folder / "report.txt")
    print(f"{'Every step passed' if passed else 'Not every step passed'}. The report is {report}.")
    return 0 if passed else 1
