"""The layout of `--help`, in plain text.

Typer shows panels only through Rich, whose import slows every help page down, and it prints Python's types and
ranges beside the options. The classes here read the same declarations, including `rich_help_panel`.
"""

import inspect
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

from typer.core import TyperCommand, TyperGroup

_LONGEST_SUMMARY = 200
"""A command is listed with the first sentence of its help, which is cut only beyond this many characters."""


class Panel:
    """The headings under which several commands list their options."""

    INPUT = "Input"
    OUTPUT = "Output"
    MODEL = "Model"
    REFINEMENT = "Refinement of the maps"
    HARDWARE = "Hardware"


def _write_panels(formatter: Any, rows: Iterable[tuple[str, str, str]]) -> None:
    """Write rows of a heading, a term and its description. The headings come in the order of their first rows."""
    panels: dict[str, list[tuple[str, str]]] = {}
    for heading, term, description in rows:
        panels.setdefault(heading, []).append((term, description))
    for heading, entries in panels.items():
        with formatter.section(heading):
            formatter.write_dl(entries)


def _write_example(formatter: Any, example: str | None) -> None:
    """Write a command line without wrapping it, so that it can be copied."""
    with formatter.section("Example"):
        formatter.write(f"{' ' * formatter.current_indent}{example}\n")


def _is_argument(parameter: Any) -> bool:
    return parameter.param_type_name == "argument"


def _describe(parameter: Any) -> str:
    """Return a parameter's help, followed by its default if that is a value worth showing."""
    if parameter.required or parameter.default is None:
        return parameter.help
    if _is_argument(parameter) or not parameter.is_flag:
        return f"{parameter.help} Default: {parameter.default}."
    if parameter.secondary_opts:
        return f"{parameter.help} Default: {(parameter.opts if parameter.default else parameter.secondary_opts)[0]}."
    return parameter.help


class Command(TyperCommand):
    """A command whose help lists its options under their panels, and ends with the example in its `epilog`."""

    def _placeholder(self, parameter: Any) -> str:
        """Return what stands for a parameter's value: its metavar, or else its choices, or else its name."""
        if parameter.metavar:
            return parameter.metavar
        assert self.callback is not None
        annotation = inspect.signature(self.callback).parameters[parameter.name].annotation
        literals = (part for part in (annotation, *get_args(annotation)) if get_origin(part) is Literal)
        return "|".join(get_args(next(literals, None))) or parameter.name.upper()

    def _term(self, parameter: Any) -> str:
        if _is_argument(parameter):
            return self._placeholder(parameter)
        names = ", ".join(sorted(parameter.opts, key=lambda name: name.startswith("--")))
        if parameter.is_flag:
            return " / ".join([names, *parameter.secondary_opts])
        return f"{names} {self._placeholder(parameter)}"

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [self._placeholder(each) for each in self.params if _is_argument(each)]
        required = [each for each in self.params if each.required and not _is_argument(each)]
        return [*arguments, *(f"{min(each.opts, key=len)} {self._placeholder(each)}" for each in required), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        def heading(parameter: Any) -> str:
            return "Arguments" if _is_argument(parameter) else parameter.rich_help_panel or "Options"

        parameters = sorted(self.get_params(ctx), key=_is_argument, reverse=True)
        _write_panels(formatter, ((heading(each), self._term(each), _describe(each)) for each in parameters))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_example(formatter, self.epilog)


class CommandList(TyperGroup):
    """A root command whose help lists its subcommands under their panels, and ends with the example in `epilog`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        commands: dict[str, Any] = dict(self.commands)
        rows = (
            (each.rich_help_panel, name, each.get_short_help_str(_LONGEST_SUMMARY)) for name, each in commands.items()
        )
        _write_panels(formatter, rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_example(formatter, self.epilog)
