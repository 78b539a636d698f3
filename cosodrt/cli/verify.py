"""The `cosodrt verify` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel
from cosodrt.errors import InputError

if TYPE_CHECKING:
    from cosodrt.verification.findings import Findings

_REFERENCE = "Verifying on a machine without PyTorch"


def _check_options(images: bool, gt: Path | None, report: Path | None, save: Path | None, saved: Path | None) -> None:
    if save and saved:
        raise InputError("Got both --save-reference and --reference. Record on one machine, and compare on the other.")
    if save and not images:
        raise InputError("--save-reference records PyTorch's results for your images, and none came. Give IMAGES.")
    if gt and not (images or saved):
        raise InputError("--gt scores the maps of your images, and none came. Give IMAGES, or --reference.")
    if report and (report.suffix.lower() not in (".html", ".htm") or report.is_dir()):
        raise InputError(f"The report is {report}; expected the name of a file that ends in .html.")


def _show(findings: "Findings", as_json: bool) -> None:
    for note in findings.notes:
        console.say(note)
    if as_json:
        console.print_json(findings.as_json())
        return
    console.print_table(*findings.stage_table())
    if findings.metrics:
        print()
        console.print_table(*findings.metric_table())
    print(console.printable(f"\nReference: {findings.reference}. Images: {findings.images}.\n{findings.verdict()}"))


def verify(
    model: Annotated[
        str,
        Argument(
            metavar="BUNDLE", help="A folder that `cosodrt export` wrote, or a model's name for what `predict` runs."
        ),
    ],
    paths: Annotated[
        list[Path] | None,
        Argument(
            metavar="[IMAGES]...", help="A group, or a folder of groups. Default: the sample that the bundle stores."
        ),
    ] = None,
    gt: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The images' masks. With them, the change in each metric is checked too.",
            rich_help_panel=Panel.INPUT,
        ),
    ] = None,
    report: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="Write a web page that shows the worst cases.", rich_help_panel=Panel.OUTPUT),
    ] = None,
    save_reference: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Also save the images and PyTorch's results, for --reference.",
            rich_help_panel=_REFERENCE,
        ),
    ] = None,
    reference: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Compare with what --save-reference saved. This needs no PyTorch.",
            rich_help_panel=_REFERENCE,
        ),
    ] = None,
    weights: options.Weights = None,
    backbone: options.Backbone = None,
    backend: options.Backend = "auto",
    device: options.Device = "auto",
    precision: options.Precision = None,
    ranking: options.Ranking = None,
    crf: options.Crf = None,
    detail: Annotated[
        str | None,
        Option(
            metavar="off|auto|high",
            help="The second look whose maps are compared too. Default: that of --reference, or else auto.",
            rich_help_panel=Panel.REFINEMENT,
        ),
    ] = None,
    max_batch: options.MaxBatch = None,
    threads: options.Threads = None,
    bit_depth: options.BitDepth = None,
    build: Annotated[
        bool,
        Option(
            "--build/--no-build",
            help="Build the engines that are missing, instead of failing.",
            rich_help_panel=Panel.HARDWARE,
        ),
    ] = True,
    trust_engines: options.TrustEngines = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Compare a bundle with FP32 PyTorch, stage by stage.

    It exits with 1 if a stage misses its tolerance.
    """
    from cosodrt.batch.groups import Group, find_groups
    from cosodrt.io.ownership import Claim, check_spares_inputs
    from cosodrt.verification import recording, verification
    from cosodrt.verification.report import page

    _check_options(bool(paths), gt, report, save_reference, reference)
    bundle = verification.find_bundle(model, precision, weights, backbone, backend, device, build)
    claim = Claim.of([bundle.folder, *(paths or filter(None, [reference]))], overwrite=overwrite)
    if report:
        check_spares_inputs([report], paths or ())
        claim.check_file(report)
    method = verification.method_of(bundle, ranking, crf)
    groups: Sequence[Group] = find_groups(paths, save_reference or reference) if paths else []
    expected = recording.load(reference, method, groups) if reference else None
    groups = expected.groups if expected else groups
    masks = verification.find_masks(groups, gt) if gt else None
    count = sum(len(group.images) for group in groups)
    level, record = verification.detail_of(detail, method, expected), None
    if groups and not expected:
        record = verification.recorder(bundle, method, weights, backbone, bit_depth, level)

    if record and save_reference:
        recording.check_output(save_reference, claim)
        with console.progress("Recording", count) as advance:
            recording.save(record(groups, advance), method, save_reference, claim)
        console.say(f"Saved the reference in {save_reference}.")
        expected, record = recording.load(save_reference, method), None

    pipeline = verification.load_subject(
        bundle,
        weights=weights,
        backbone=backbone,
        backend=backend,
        device=device,
        ranking=ranking,
        crf=crf,
        detail=level if groups else "off",
        max_batch=max_batch,
        bit_depth=bit_depth,
        build=build,
        trust_engines=trust_engines,
    )
    console.say(f"Verifying {pipeline}.")
    with console.progress("Verifying", count * (2 if record else 1) or None) as advance:
        if expected := record(groups, advance) if record else expected:
            findings = verification.verify_recording(bundle, pipeline, expected, masks, advance)
        else:
            findings = verification.verify_stored(bundle, pipeline)

    _show(findings, as_json)
    if report:
        claim.write_file(report, page(findings, str(pipeline), claim.stamp(report.name)))
        console.say(f"Wrote the report to {report}.")
    if findings.divergence:
        raise typer.Exit(1)
