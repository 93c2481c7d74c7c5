"""The docs say what the code does. models/test_examples.py runs their Python."""

import re
import shlex
from pathlib import Path

import typer

import support_table
from turnout.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text() == support_table.page(), "run: python tests/support_table.py"


def test_commands_have_the_options_that_are_shown():
    commands = typer.main.get_command(app).commands
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = re.findall(
        r"^turnout (.*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.MULTILINE
    )
    assert len(lines) > len(commands)
    for line in lines:
        name, *arguments = shlex.split(line.partition(" < ")[0], comments=True)
        commands[name].make_context(name, arguments)


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
