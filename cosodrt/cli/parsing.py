"""Checks that apply to the arguments of every command."""

import copy
from pathlib import Path
from typing import Any

from typer.core import TyperGroup

from cosodrt.io.files import check_no_link_loop


def _given_values(command: Any, context: Any, arguments: list[str]) -> dict[Any, list[Any]]:
    """Parse a command's arguments as if each option could be repeated, to see all that was given for each parameter."""
    collecting = copy.copy(command)
    collecting.params = list(map(copy.copy, command.params))
    for parameter in collecting.params:
        parameter.multiple = parameter.param_type_name == "option"
    values, _, _ = collecting.make_parser(context).parse_args(list(arguments))
    given = {parameter: values.get(parameter.name) for parameter in command.params}
    return {
        parameter: list(value) if isinstance(value, list | tuple) else [value]
        for parameter, value in given.items()
        if isinstance(value, list | tuple | str)
    }


def _refuse_dropped_values(option: Any, values: list[Any], context: Any) -> None:
    """Fail if an option is repeated with different values, because the parser would silently keep only the last."""
    if option.multiple or len(set(values)) < 2:
        return
    if option.is_flag:
        context.fail(f"Got both {option.opts[0]} and {option.secondary_opts[0]}; expected one of them.")
    context.fail(
        f"{option.opts[0]} is given {len(values)} times ({', '.join(map(repr, values))}), but it takes one value. "
        "Keep one, or run the command once for each."
    )


class CheckedCommands(TyperGroup):
    """A root command that checks the arguments of whichever command is called, before that command sees them."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        if command is not None:
            context = command.context_class(command, parent=ctx, info_name=name)
            for parameter, values in _given_values(command, context, arguments).items():
                if parameter.param_type_name == "option":
                    _refuse_dropped_values(parameter, values, context)
                for value in values:
                    if isinstance(value, str):
                        check_no_link_loop(Path(value))
        return name, command, arguments
