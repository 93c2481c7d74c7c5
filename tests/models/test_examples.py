"""The docs' Python examples run, page by page, with a small model in the place of each on the Hub."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import turnout
from models.support import edited, with_tokenizer

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
FAMILIES = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": "granitemoe",
    "openai/gpt-oss-120b": "gpt_oss",
    "Qwen/Qwen3-30B-A3B": "qwen3_moe",
    "zai-org/GLM-5": "glm_moe_dsa",
}
X = torch.randn(5, 128, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def run(saved, tmp_path):
    """Runs a page's examples, with `changes` to their text and `names` predefined. Returns their globals."""

    def run_page(page, changes=None, **names):
        code = "\n".join(EXAMPLE.findall((ROOT / page).read_text()))
        for old, new in {'device="cuda"': 'device="cpu"', **(changes or {})}.items():
            code = code.replace(old, new)
        for name in filter(code.__contains__, FAMILIES):
            source = saved(FAMILIES[name], num_hidden_layers=4)[0]
            code = code.replace(name, str(with_tokenizer(edited(source, tmp_path / FAMILIES[name]))))
        exec(code, names)
        return names

    return run_page


def assert_like(out, x):
    assert len(out) == len(x)
    assert out.float().norm() > 0


def test_every_page_with_an_example_has_a_test():
    pages = [page for page in (ROOT / "docs").rglob("*.md") if EXAMPLE.search(page.read_text())]
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert pages
    assert [page.name for page in pages if f'"{page.relative_to(ROOT)}"' not in tests] == []


@pytest.mark.parametrize(
    ("page", "rows"),
    [
        ("README.md", "x"),
        ("docs/guide/moe.md", "x"),
        ("docs/guide/linear.md", "x"),
        ("docs/guide/attention.md", "q"),
    ],
)
def test_operations(run, page, rows):
    names = run(page)
    assert_like(names["out"], names[rows])


def test_batch_invariance(run):
    names = run("docs/guide/invariance.md")
    assert_like(names["prefill"], names["q"])


def test_checkpoints(run):
    tables = {"block_table": [[2]], "query_starts": [0, 5], "kv_lens": [5]}
    given = {name: torch.tensor(values, dtype=torch.int32) for name, values in tables.items()}
    # The small model has two heads, and too narrow a latent for scales in groups.
    changes = {"tp=(0, 8)": "tp=(0, 2)", '"fp8_groups"': '"fp8"'}
    names = run("docs/guide/checkpoints.md", changes, x=X, **given)
    assert_like(names["y"], X)
    assert torch.equal(names["restored"](X), names["layer"](X))


def test_parallel(run, saved, monkeypatch):
    checkpoint = saved("mixtral", num_hidden_layers=4)[0]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        names = run("docs/guide/parallel.md", checkpoint=checkpoint, x=X, group=dist.group.WORLD)
        whole = names["layer"](X).float()
    finally:
        dist.destroy_process_group()
    assert (names["y"] - whole).norm() < 0.01 * whole.norm()


def test_transformers(run, capsys):
    names = run("docs/guide/transformers.md")
    assert len(capsys.readouterr().out.split()) == 2 * (5 + 4)
    assert names["stock"].get_experts_implementation() == {"": "turnout"}


def test_serve(run, monkeypatch):
    from serve.support import ScriptedEngine, byte_tokenizer, serving

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tokenizer = byte_tokenizer()
    with serving(ScriptedEngine(tokenizer, "Paris."), tokenizer) as site:
        changes = {":8000/": f":{site.port}/", next(iter(FAMILIES)): "tiny"}
        assert run("docs/guide/serve.md", changes)["answer"].choices[0].message.content == "Paris."


def test_tuning(run, cli, saved, tmp_path, monkeypatch, made_up_ceilings):
    monkeypatch.chdir(tmp_path)
    gpt_oss, qwen = (saved(family, num_hidden_layers=4)[0] for family in ("gpt_oss", "qwen3_moe"))
    assert cli("tune", gpt_oss, qwen, "-t", 5, "-o", "h100.json", "--device", "cpu")[0] == 0
    changes = {"tp=(0, 4), ": "", 'A3B", ': 'A3B", device="cpu", '}
    names = run("docs/guide/tuning.md", changes, turnout=turnout, experts=turnout.load_layer(qwen, 3).experts)
    assert "h100.json" in str(names["layer"].explain(5))
    assert_like(names["layer"](X), X)
