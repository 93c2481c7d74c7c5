"""The docs say what the code does. models/test_examples.py runs their Python."""

import inspect
import operator
import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

import support_table
import turnout
from turnout.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]
COMMANDS = typer.main.get_command(app).commands


def code_blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text() == support_table.page(), "run: python tests/support_table.py"


def test_the_measured_tables_are_those_of_the_stored_runs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tables = runpy.run_path(str(ROOT / "benchmarks/tables.py"))
    texts = [page.read_text() for page in tables["PAGES"]]
    assert {match[2] for text in texts for match in tables["BLOCK"].finditer(text)} == set(tables["BLOCKS"])
    assert list(map(tables["rewritten"], texts)) == texts, "run: python benchmarks/tables.py"


def test_the_api_reference_has_every_name_and_its_true_signature():
    text = code_blocks(ROOT / "docs/reference/api.md", "text")
    signatures = dict(re.findall(r"^([\w.]+)(\(.*?\))$", text, re.MULTILINE | re.DOTALL))
    assert set(turnout.__all__) - {name.split(".")[0] for name in signatures} == {"Plan", "__version__"}
    for name, shown in signatures.items():
        signature = inspect.signature(operator.attrgetter(name)(turnout))
        parameters = [
            parameter.replace(annotation=parameter.empty)
            for parameter in signature.parameters.values()
            if parameter.name != "self"
        ]
        assert " ".join(shown.split()) == str(inspect.Signature(parameters)).replace("'", '"'), name


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_documented(name):
    common, *sections = prose(ROOT / "docs/reference/cli.md").split("\n## ")
    own = dict(section.split("\n", 1) for section in sections)
    own["tune"] = prose(ROOT / "docs/guide/tuning.md")
    own["bench-sglang"] += own["bench-vllm"]
    text = common + own[name]
    options = [option for each in COMMANDS[name].params for option in (*each.opts, *each.secondary_opts)]
    assert [each for each in options if each[0] == "-" and not re.search(f"`{each}[` ]", text)] == []


def test_commands_have_the_options_that_are_shown():
    text = "".join(code_blocks(page, "sh") for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"^(?:\w+=\S+ )*turnout (.*)", text, re.MULTILINE)
    assert len(lines) > len(COMMANDS)
    for line in lines:
        name, *arguments = shlex.split(line.partition(" < ")[0], comments=True)
        COMMANDS[name].make_context(name, arguments)


def test_the_cpp_guide_quotes_the_example():
    example = (ROOT / "examples/cpp/layer.cpp").read_text()
    lines = code_blocks(ROOT / "docs/guide/cpp.md", "cpp").splitlines()
    assert lines
    assert [line for line in lines if line not in example] == []


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []
