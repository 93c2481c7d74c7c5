"""The docs say what the code does."""

import re
from pathlib import Path

import pytest

import support_table

ROOT = Path(__file__).parents[1]


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text() == support_table.page(), "run: python tests/support_table.py"


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/attention.md"])
def test_examples_run(page):
    """Each page's examples, in order. Those that download a model have tests of their own."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    offline = [each for each in examples if not re.search("load_layer|from_pretrained", each)]
    names = {}
    exec("\n".join(offline), names)
    assert len(names["out"]) == len(names["x" if "x" in names else "q"])
    assert names["out"].float().norm() > 0


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
