"""The MoE families of the installed transformers, and the docs' list of them."""

import pytest
import transformers

from models import walk
from turnout.integrations.transformers import release

IS_NEWEST = transformers.__version__.startswith("{}.{}.".format(*release.NEWEST))
# One for each activation, each way to store experts, and each reason to decline.
SAMPLE = (
    "aria",
    "deepseek_v4",
    "ergo",
    "gemma4",
    "inkling2",
    "llama4",
    "minimax_m3_vl",
    "nemotron_h",
    "step3p7",
)


@pytest.mark.parametrize("family", [each for each in SAMPLE if each in walk.FAMILIES])
def test_a_family_runs_as_the_docs_say(family, tmp_path):
    assert walk.line(walk.visit(family, tmp_path)) in walk.PAGE.read_text().splitlines()


@pytest.mark.skipif(not IS_NEWEST, reason="The page is of the newest release.")
def test_the_docs_list_every_family():
    lines = walk.PAGE.read_text().splitlines()
    assert sorted(line.split("`")[1] for line in lines if line.startswith("| `")) == walk.FAMILIES


@pytest.mark.slow
def test_every_family_runs_or_is_declined():
    rows = list(walk.walk())
    assert all(bool(row.activations) != bool(row.declined) for row in rows)
    if IS_NEWEST:
        assert sum(bool(row.activations) for row in rows) >= 65
        assert walk.page(rows) == walk.PAGE.read_text()
