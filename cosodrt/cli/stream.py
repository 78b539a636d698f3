"""The `cosodrt stream` command."""

import dataclasses
import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer
from typer import Argument, Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel

if TYPE_CHECKING:
    from cosodrt.video import FrameResult


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT, SIGTERM and SIGHUP, so that the current frame can be finished first.

    If the same signal comes again, it has its usual effect at once.
    """
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = {number: handler for number in numbers if (handler := signal.getsignal(number)) != signal.SIG_IGN}

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, previous[signal.Signals(number)])

    for number in previous:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _claim_stdout() -> TextIO:
    """Return a stdout that only results reach.

    Anything that native code prints to stdout, as Jetson's camera plug-in does, is redirected to stderr.
    """
    if sys.stdout is sys.__stdout__:
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    return sys.stdout


def _json_line(marked: "FrameResult", written: Path | None) -> str:
    """Return the JSON for one frame and state. `written` is the file of its map, if one was written."""
    presence = None if marked.presence is None else round(marked.presence, 4)
    height, width = marked.map.shape
    line = {"index": marked.index, "time": round(marked.time, 3), "width": width, "height": height}
    objects = [one.summary() for one in marked.objects]
    found = {"box": marked.box, "presence": presence, "objects": objects}
    optional = {"name": marked.name, "map": written and str(written)}
    return json.dumps(line | found | {key: value for key, value in optional.items() if value is not None})


@options.with_loading
def stream(
    loading: options.Loading,
    source: Annotated[str, Argument(metavar="SOURCE", help="A video file, a camera number or a GStreamer pipeline.")],
    state: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="The object to mark, from `cosodrt fit`. Repeat it for several. Models of single images take none.",
            rich_help_panel=Panel.INPUT,
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="DIR", help="Also write each map as a PNG file.", rich_help_panel=Panel.OUTPUT),
    ] = None,
    overlay: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Also write an .mp4 or .mov video with the object tinted.",
            rich_help_panel=Panel.OUTPUT,
        ),
    ] = None,
    limit: Annotated[
        int | None,
        Option(min=1, max=2**62, metavar="N", help="Stop after this many frames.", rich_help_panel=Panel.INPUT),
    ] = None,
    live: Annotated[
        bool | None,
        Option(
            "--live/--every-frame",
            help="Skip to the newest frame to keep up, or mark every frame. Default: by the source.",
            rich_help_panel=Panel.INPUT,
        ),
    ] = None,
    independent: Annotated[
        bool,
        Option(
            "--independent",
            help="Mark each frame on its own, without the help of the frame before.",
            rich_help_panel=Panel.REFINEMENT,
        ),
    ] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Mark a saved object in a video or a camera's frames.

    One line of JSON is printed for each frame and state.
    """
    from cosodrt import video
    from cosodrt.models import registry
    from cosodrt.runtime.state import load_named, named_if_several

    parsed = video.VideoSource.parse(source)
    named = load_named(state or ())
    first = next(iter(named.values()), None)
    fitted = named_if_several(named)
    recorded = parsed.files()
    inputs, is_live = [*recorded, *(state or ())], bool(live) or not (parsed.waits_for_reader and recorded)
    maps = video.MapFolder(out, inputs, live=is_live, overwrite=overwrite) if out else None
    recording = video.OverlayVideo(overlay, inputs, live=is_live, overwrite=overwrite) if overlay else None
    if maps and len(named) > 1:
        for name in named:
            maps.of_object(name)
    if first and first.model in registry.MODELS and loading.model is None and loading.weights is None:
        loading = dataclasses.replace(loading, model=first.model)
    pipeline, lines = loading.load(), _claim_stdout()

    frames = video.stream(
        pipeline, parsed, fitted, limit=limit, live=live, independent=independent, stop=lambda: bool(received)
    )
    count = seen = 0
    damage = None
    with (
        _stop_signals() as received,
        maps or nullcontext(),
        recording or nullcontext(),
        closing(frames),
    ):
        try:
            for marked in frames:
                print(_json_line(marked, maps.write(marked) if maps else None), file=lines, flush=True)
                if recording:
                    recording.write(marked)
                count, seen = count + (marked.index >= seen), marked.index + 1
        except video.LostFramesError as error:
            damage = error
    skipped = f", and passed over {seen - count} to keep up" if seen > count and not damage else ""
    console.say(f"Marked {count} frame{'s' * (count != 1)}{skipped}.")
    if received:
        raise typer.Exit(128 + received[0])
    if damage:
        raise damage
