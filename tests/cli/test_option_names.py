import typer

from cosodrt.cli import app


def test_no_metavar_spells_its_parameters_name():
    """Typer 0.27 takes such a metavar for the option's name, so that `--device` becomes `--DEVICE`."""
    parameters = [
        parameter for command in typer.main.get_command(app).commands.values() for parameter in command.params
    ]
    options = [parameter for parameter in parameters if parameter.param_type_name == "option" and parameter.metavar]
    assert options and [option.name for option in options if option.metavar.lower() == option.name] == []
