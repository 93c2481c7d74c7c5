"""Releases of transformers that Turnout was not tested on, and the private names that could move."""

import ast
import importlib
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

import turnout
from models.support import CONFIGS, DEVICES, assert_same_model
from models.test_generation import batched
from turnout.integrations import transformers as integration
from turnout.integrations.transformers import batching, fusion, masks, paged_model, release, trial

ROOT = Path(__file__).parents[2]


@pytest.fixture
def version(monkeypatch):
    monkeypatch.setattr(trial, "_passed", set())

    def pretend(name):
        monkeypatch.setattr(release, "installed", lambda: name)

    pretend("5.99.0.dev0")
    return pretend


def test_ci_runs_the_releases_that_count_as_tested():
    for file, operator, series in (
        ("pyproject.toml", ">=", release.OLDEST),
        ("constraints.txt", "==", release.NEWEST),
    ):
        found = re.search(rf"transformers{operator}(\d+)\.(\d+)", (ROOT / file).read_text())
        assert tuple(map(int, found.groups())) == series


@pytest.mark.parametrize("family", CONFIGS)
def test_an_untested_release_runs_after_one_trial(saved, version, capsys, family):
    folder, original = saved(family)
    state = torch.get_rng_state()
    for _ in range(2):
        model = turnout.from_pretrained(folder, device="cpu")
    assert torch.equal(torch.get_rng_state(), state)
    errors = capsys.readouterr().err
    assert errors.count(f"5.99.0.dev0, but passed a trial of a small {family} model") == 1
    assert errors.count("Turnout runs the MoE") == 2
    assert_same_model(model, original)


def test_a_tested_release_has_no_trial(saved, version, capsys):
    version("5.27.9")
    turnout.from_pretrained(saved("mixtral")[0], device="cpu")
    assert "trial" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "module", "name", "moved", "words"),
    [
        ("gpt_oss", fusion, "pop_cache", lambda _: None, "ValueError: The mask covers|its logits are"),
        (
            "granitemoe",
            masks,
            "prepare_padding_mask",
            lambda *_: None,
            "its logits are .* from the reference",
        ),
        (
            "glm_moe_dsa",
            masks,
            "create_causal_mask",
            lambda config: None,
            "TypeError: .* positional argument",
        ),
        ("mixtral", paged_model, "_window", lambda *_: None, "its logits are .* from the reference"),
    ],
    ids=["cache", "padding", "signature", "pages"],
)
def test_what_moved_is_refused_each_time(saved, version, monkeypatch, family, module, name, moved, words):
    folder, original = saved(family)
    monkeypatch.setattr(module, name, moved)
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=rf"5\.99\.0.* moved, for a small {family} model gave .*({words})"
        ):
            turnout.from_pretrained(folder, device="cpu")
    assert_same_model(turnout.from_pretrained(folder, device="cpu", attn_implementation="eager"), original)


def test_batching_has_a_trial_of_its_own(saved, version, monkeypatch, capsys):
    model = turnout.from_pretrained(saved("deepseek_v3")[0], device="cpu")
    with monkeypatch.context() as moved:
        moved.setattr(batching, "_ragged_mask", lambda _: None)
        with pytest.raises(RuntimeError, match="moved, for continuous batching of a small deepseek_v3 model"):
            batched(model, [[2, 3]])
    batched(model, [[2, 3]])
    assert "passed a trial of continuous batching" in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
def test_the_batching_trial_leaves_random_numbers_alone(saved, version, device):
    model = turnout.from_pretrained(saved("mixtral")[0], device=device)
    module = torch.cuda if device == "cuda" else torch
    state = module.get_rng_state()
    model.init_continuous_batching()
    assert len(trial._passed) == 2
    assert torch.equal(module.get_rng_state(), state)


def test_an_old_release_or_a_missing_name_stops_the_import(version, monkeypatch):
    monkeypatch.setitem(sys.modules, f"{integration.__name__}.model", None)
    with pytest.raises(ImportError, match="moved, for importing it gave ModuleNotFoundError"):
        importlib.reload(integration)
    version("5.18.0")
    with pytest.raises(ImportError, match=r"transformers is 5\.18\.0; expected 5\.19 or later"):
        importlib.reload(integration)


def test_only_one_file_reaches_into_private_names():
    """Private to transformers: it has the name, and neither PyTorch's modules nor Turnout define it."""
    stock = Path(transformers.__file__).parent
    sources = ("modeling_utils.py", "configuration_utils.py", "generation/utils.py", "cache_utils.py")
    files = [*map(stock.joinpath, sources), *stock.glob("generation/continuous_batching/*.py")]
    theirs = set(re.findall(r"(?:def |\.)(_[a-z]\w*)", "".join(map(Path.read_text, files))))
    reached = {}
    for path in Path(turnout.__file__).parent.rglob("*.py"):
        text = path.read_text()
        if re.search(r"^\s*(import|from) (turnout\.integrations\.)?transformers", text, re.MULTILINE):
            names = {
                node.attr
                for node in ast.walk(ast.parse(text))
                if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "torch")
            }
            if found := (names & theirs) - set(dir(torch.nn.Module())):
                reached[path.name] = found
    assert "_attn_implementation" in reached.pop("private.py")
    assert reached == {}
