"""The MoE families of the installed transformers, and the docs' list of them."""

import pytest

from models import walk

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
IN_THE_OLDEST = ("aria", "gemma4", "llama4", "nemotron_h")


@pytest.mark.parametrize("family", SAMPLE)
def test_a_family_runs_as_the_docs_say(family, tmp_path):
    if not walk.IS_NEWEST and family not in IN_THE_OLDEST:
        pytest.skip("The oldest release lacks it, or runs it in another way.")
    assert walk.line(walk.visit(family, tmp_path)) in walk.PAGE.read_text().splitlines()


@pytest.mark.skipif(not walk.IS_NEWEST, reason="The page is of the newest release.")
def test_the_docs_list_every_family():
    lines = walk.PAGE.read_text().splitlines()
    assert sorted(line.split("`")[1] for line in lines if line.startswith("| `")) == walk.FAMILIES


@pytest.mark.slow
@pytest.mark.skipif(not walk.IS_NEWEST, reason="The page is of the newest release.")
def test_every_family_runs_or_is_declined():
    rows = list(walk.walk())
    assert all(bool(row.activations) != bool(row.declined) for row in rows)
    assert sum(bool(row.activations) for row in rows) >= 65
    assert walk.page(rows) == walk.PAGE.read_text()
