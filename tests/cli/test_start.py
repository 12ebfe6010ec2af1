"""The module that starts the command."""

import sys

import pytest
import typer

import hf_longctx_command
from hf_longctx.cli import app
from tests.helpers import python


def test_the_help_lists_each_command_as_it_describes_itself():
    commands = typer.main.get_command(app).commands
    wanted = " ".join(f"{name} {command.get_short_help_str(200)}" for name, command in commands.items())
    assert hf_longctx_command.HELP.split("Commands:")[1].split("\n\n")[0].split() == wanted.split()


def test_the_help_loads_no_library():
    code = "import sys, hf_longctx_command; hf_longctx_command.main(); assert 'torch' not in sys.modules"
    assert python(code, "--help").stdout.startswith("Usage: hf-longctx")


def test_other_arguments_reach_the_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["hf-longctx", "doctor", "--help"])
    with pytest.raises(SystemExit):
        hf_longctx_command.main()
    assert "--device" in capsys.readouterr().out
