"""`turnout tune`, its file, and the calls that choose kernels by it."""

import copy
import dataclasses
import itertools
import json
import pickle
import random
import re
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import oracle
import turnout
from ops.cases import Case, Draw
from ops.harness import assert_accurate
from turnout import _devices, _native
from turnout._tuning import choices as _choices
from turnout._tuning.file import Environment, LayerTimes, Tuning
from turnout.bench import measure
from turnout.cli import app

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
STORED = Path(__file__).with_name("fixtures") / "tuning-v1.json"
CASE = Case(tokens=40)


@pytest.fixture
def tune(made_up_ceilings, tmp_path):
    """Runs the command with made-up ceilings, and returns its result and its file's path."""

    def invoke(*arguments, device="cpu"):
        path = tmp_path / "tuning.json"
        return CliRunner().invoke(
            app, ["tune", "--device", device, "-o", *map(str, (path, *arguments))]
        ), path

    return invoke


def _applicable(experts):
    def applies(kernel):
        try:
            return turnout.explain(experts, 40, 2, kernel=kernel)
        except ValueError:
            return False

    return list(filter(applies, _devices.kernel_names(experts.device)))


@dataclasses.dataclass
class Crossing:
    """A tuning by which `early` is fastest from 2 to 9 tokens, and `late` from 10 to 32."""

    problem: object
    path: Path
    early: str
    late: str

    @property
    def tuned(self):
        return self.problem._replace(experts=self.problem.experts.tuned(self.path))


def _crossing(device, folder, early=-1, late=0):
    problem, path = CASE.build(device), folder / "crossing.json"
    kernels = _applicable(problem.experts)
    if len(kernels) < 2:
        pytest.skip("only one kernel runs here")
    early, late = kernels[early], kernels[late]
    times = {2: {early: 10, late: 25}, 12: {early: 30, late: 25}, 32: {early: 70, late: 25}}
    layer = LayerTimes(problem.experts._shape(), 2, "bfloat16", times)
    path.write_bytes(Tuning("", Environment.of(problem.x.device), [layer]).to_json())
    return Crossing(problem, path, early, late)


@pytest.fixture(params=DEVICES)
def crossing(request, tmp_path):
    return _crossing(request.param, tmp_path)


@pytest.fixture
def forced(monkeypatch):
    """The kernel that each call asked the binding for, or None if it left that to the plan."""
    seen = []
    for name in ("moe", "moe_from_logits"):
        run = getattr(_native, name)
        keywords = list(getattr(turnout, name).__kwdefaults__)
        place = keywords.index("kernel") - len(keywords)

        def record(*given, run=run, place=place):
            seen.append(given[place])
            return run(*given)

        monkeypatch.setattr(_native, name, record)
    return seen


@pytest.mark.parametrize("device", DEVICES)
def test_the_command_times_every_kernel_and_the_fastest_is_chosen(tune, device):
    result, path = tune("4x2x160x192", "--format", "mxfp4", "-t", "16,1", device=device)
    assert result.exit_code == 0, result.exception
    experts = CASE.build(device).experts
    (layer,) = json.loads(path.read_text())["layers"]
    assert list(layer["microseconds"]) == ["1", "16"]
    for tokens, times in layer["microseconds"].items():
        assert list(times) == _applicable(experts)
        assert turnout.explain(experts.tuned(path), int(tokens), 2).kernel == min(times, key=times.get)
        assert re.search(
            rf"^ +{tokens} .* {min(times, key=times.get)} +\d+\.\d\dx$", result.stdout, re.MULTILINE
        )


def test_one_file_serves_every_rank(tune):
    result, path = tune("5x2x64x96", "--tp", 4, "--ep", 2, "-t", 1)
    assert result.exit_code == 0, result.exception
    assert len(json.loads(path.read_text())["layers"]) == 2
    whole = Case("dense", experts=5, hidden=64, intermediate=96).build("cpu").experts
    for tp, ep in itertools.product(range(4), range(2)):
        plan = turnout.explain(whole.shard(tp=(tp, 4), ep=(ep, 2)).tuned(path), 1, 2)
        assert ("forces" in str(plan)) == (tp < 3)


def test_a_wrong_output_leaves_the_old_file(tune, monkeypatch, tmp_path):
    (tmp_path / "tuning.json").write_text("old")
    monkeypatch.setattr(measure, "moe_from_logits", lambda *_, out, **__: out.zero_())
    result, path = tune("4x2x64x64", "-t", 1)
    assert (result.exit_code, path.read_text()) == (1, "old")
    assert "has an error of 1.0e+00" in result.stderr
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("4x2x64", "MODEL is '4x2x64'; expected a folder"),
        ("4x5x64x64", "is top-5 of 4 experts"),
        ("2000x2x64x64", "expected up to 1024 experts"),
        ("4x2x64x40", "expected positive multiples of 32"),
        ("1024x2x131072x131072", "do not fit in memory"),
        ("4x2x64x64 --revision v2", "--revision was given with the shape"),
        (". --format fp8", "--format is for random weights"),
        ("4x2x64x64 -t 0", "--tokens holds '0'"),
        ("4x2x64x64 -o no/such/folder.json", "a folder that exists"),
    ],
)
def test_bad_options_are_refused(tune, arguments, message):
    result, path = tune(*arguments.split())
    assert message in str(result.exception)
    assert not path.exists()


def test_calls_run_what_explain_says_in_a_workspace_sized_for_more(forced, crossing):
    problem = crossing.tuned
    size = turnout.explain(problem.experts, 40, 2).workspace_bytes
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=problem.x.device)
    logits, expected = Draw(problem.x.device).normal(40, 4), oracle.moe(*problem)
    kernels = {1: None, 2: crossing.early, 9: crossing.early, 10: crossing.late, 32: crossing.late, 33: None}
    for tokens, kernel in kernels.items():
        rows = problem.rows(slice(tokens))
        assert_accurate(turnout.moe(*rows, workspace=workspace), expected[:tokens], problem.experts)
        turnout.moe_from_logits(*rows[:2], logits[:tokens], 2, workspace=workspace)
        assert forced[-2:] == [kernel, kernel]
        plan = turnout.explain(problem.experts, tokens, 2)
        assert plan.kernel == (kernel or turnout.explain(crossing.problem.experts, tokens, 2).kernel)
        assert f"tuning:    {crossing.path} {f'forces {kernel}' if kernel else 'has no times'}" in str(plan)


def test_the_workspace_covers_a_hungrier_kernel_at_fewer_tokens(crossing, monkeypatch):
    """The CPU's kernels all need the same, so the early one is made to ask for more."""
    real, experts = _choices.Choices._workspace_bytes, crossing.tuned.experts

    def hungry(choices, choice, tokens, *rest):
        return real(choices, choice, tokens, *rest) + 2**30 * tokens * (choice.kernel == crossing.early)

    monkeypatch.setattr(_choices.Choices, "_workspace_bytes", hungry)
    gigabytes = [turnout.explain(experts, tokens, 2).workspace_bytes >> 30 for tokens in (1, 5, 9, 20, 40)]
    assert gigabytes == [0, 5, 9, 9, 9]


@pytest.mark.gpu
def test_the_workspace_never_shrinks_whichever_kernels_cross(tmp_path):
    for early, late in itertools.permutations(range(len(_applicable(CASE.build("cuda").experts))), 2):
        experts = _crossing("cuda", tmp_path, early, late).tuned.experts
        most = 0
        for tokens in range(1, 41):
            plan = turnout.explain(experts, tokens, 2)
            most = max(most, turnout.explain(experts, tokens, 2, kernel=plan.kernel).workspace_bytes)
            assert plan.workspace_bytes >= most


def test_other_options_are_not_tuned(forced, crossing):
    rows = crossing.tuned.rows(slice(5))
    for options in ({"kernel": crossing.late}, {"batch_invariant": True}, {"gate_input": True}):
        untuned = turnout.moe(*crossing.problem.rows(slice(5)), **options)
        assert torch.equal(turnout.moe(*rows, **options), untuned)
        assert forced[-1] == options.get("kernel")
        assert "is not used with" in str(turnout.explain(rows.experts, 5, 2, **options))
    turnout.moe(rows.x.half(), *rows[1:])
    turnout.moe(*rows[:2], rows.ids[:, :1], rows.gates[:, :1])
    turnout.moe(*rows, batch_invariant=0)
    turnout.moe(*rows, kernel="")
    assert forced[-4:] == [None, None, crossing.early, crossing.early]


def test_bad_arguments_are_still_named(crossing):
    problem = crossing.tuned
    with pytest.raises(TypeError, match="x is of type list"):
        turnout.moe([], *problem[1:])
    with pytest.raises(ValueError, match="ids has 1 dimension"):
        turnout.moe(*problem._replace(ids=problem.ids[0]))
    with pytest.raises(TypeError, match="kernel is of type bool"):
        turnout.moe(*problem, kernel=False)
    with pytest.raises(TypeError, match="gate_input is of type Tensor"):
        turnout.moe(*problem, gate_input=problem.gates)


def test_compiled_calls_are_tuned(forced, tmp_path):
    crossing = _crossing("cpu", tmp_path)
    torch.compile(turnout.moe, fullgraph=True, backend="eager")(*crossing.tuned.rows(slice(5)))
    assert forced == [crossing.early]


def test_what_stays_tuned(crossing, monkeypatch):
    def is_tuned(experts):
        return "tuning:" in str(turnout.explain(experts, 5, 2))

    experts = crossing.tuned.experts
    crossing.path.unlink()
    stored = pickle.dumps(experts)
    assert all(map(is_tuned, (copy.deepcopy(experts), pickle.loads(stored), experts.to(experts.device))))
    assert not any(map(is_tuned, (crossing.problem.experts, experts.shard(tp=(0, 2)))))
    assert experts.down.values.data_ptr() == crossing.problem.experts.down.values.data_ptr()
    monkeypatch.setattr(_native, "__version__", "99")
    assert is_tuned(pickle.loads(stored))
    monkeypatch.setattr(_devices, "model_name", lambda _: "another card")
    with pytest.warns(UserWarning, match="no longer tuned: .*crossing.json is stale"):
        assert not is_tuned(pickle.loads(stored))


def test_choices_agree_with_trying_every_batch_size():
    draw = random.Random(0)
    for _ in range(200):
        sizes = sorted(draw.sample(range(1, 60), draw.randint(1, 5)))
        times = {
            tokens: {kernel: draw.random() for kernel in draw.sample("abcd", draw.randint(1, 4))}
            for tokens in sizes
        }
        expected = {tokens: min(each, key=each.get) for tokens, each in times.items()}
        for low, high in itertools.pairwise(sizes):
            for tokens in range(low + 1, high):
                part = (tokens - low) / (high - low)
                both = times[low].keys() & times[high].keys()
                if lines := {each: times[low][each] * (1 - part) + times[high][each] * part for each in both}:
                    expected[tokens] = min(lines, key=lines.get)
        choices = _choices.fastest_kernels(times)
        assert [(t, kernel) for first, last, kernel in choices for t in range(first, last + 1)] == sorted(
            expected.items()
        )


@pytest.fixture
def stored(monkeypatch):
    """Experts for the stored file, which commit 67b6e14 wrote, on a CPU that passes for the one it timed."""
    monkeypatch.setattr(_devices, "model_name", lambda _: "AMD EPYC")
    experts = CASE.build("cpu").experts
    if "avx2" not in _applicable(experts):
        pytest.skip("these tests need two kernels")
    return experts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_opens(stored, tmp_path, encoding):
    path = tmp_path / "réglage [1].json"
    path.write_text(STORED.read_text(), encoding, newline="\r\n")
    best = "avx512" if "avx512" in _applicable(stored) else "avx2"
    assert f"forces {best} from 1 to 64 tokens" in str(turnout.explain(stored.tuned(path), 20, 2))


def _tuned_elsewhere(experts, folder, kernels, microseconds):
    """By the stored file, as another version with these kernels would have written it."""
    document = json.loads(STORED.read_text()) | {"turnout": "99.0", "kernels": kernels}
    document["layers"][0]["microseconds"] = microseconds
    (folder / "other.json").write_text(json.dumps(document))
    return experts.tuned(folder / "other.json")


def test_choices_outlive_a_change_of_version_and_kernels(forced, stored, tmp_path):
    """Untuned, no call would run `generic`. The file never heard of `avx2`, and `gone` is gone."""
    times = {1: {"generic": 1, "gone": 2}, 8: {"generic": 1, "gone": 2}, 32: {"generic": 2, "gone": 1}}
    experts = _tuned_elsewhere(stored, tmp_path, ["gone", "generic"], times)
    problem = CASE.build("cpu")._replace(experts=experts)
    expected = oracle.moe(*problem)
    for tokens in (1, 5, 8, 20, 32):
        assert_accurate(turnout.moe(*problem.rows(slice(tokens))), expected[:tokens], experts)
    # Where `gone` won, nothing shows that the runner-up beats the untuned choice.
    assert forced == ["generic"] * 3 + [None] * 2
    text = str(turnout.explain(experts, 5, 2))
    assert "forces generic from 1 to 8 tokens" in text
    assert "gone or refuse these experts: gone" in text
    assert re.search("never timed .*avx2", text)


def test_the_runner_up_to_a_vanished_kernel_is_chosen_if_it_beat_the_untuned_choice(stored, tmp_path):
    times = {"gone": 1, "generic": 2, turnout.explain(stored, 8, 2).kernel: 3}
    experts = _tuned_elsewhere(stored, tmp_path, list(times), {8: times})
    assert turnout.explain(experts, 8, 2).kernel == "generic"


def test_a_file_with_no_kernel_left_changes_nothing(stored, tmp_path):
    experts = _tuned_elsewhere(stored, tmp_path, ["gone"], {1: {"gone": 1}, 8: {"gone": 1}})
    tuned, untuned = (turnout.explain(each, 4, 2) for each in (experts, stored))
    assert (tuned.kernel, tuned.workspace_bytes) == (untuned.kernel, untuned.workspace_bytes)
    assert "has no times for 4 tokens" in str(tuned)


SPOILED = [
    ('"AMD EPYC"', '"NVIDIA H200"', "is stale: it was timed on NVIDIA H200, and cpu is AMD EPYC"),
    ('"format_version": 1', '"format_version": 2', "format_version is 2; this Turnout reads 1"),
    ('"format": "turnout-tuning",', "", "expected a file from `turnout tune`"),
    (r"(?s)\"64\".*", "", "it is not JSON, or is cut off"),
    (r"(?s).+", "", "it is not JSON"),
    (r"(?s).+", "[" * 10**5, "it is not JSON"),
    (r"(?s).+", " " * 2**22 + "{}", "it has more than 4194304 bytes"),
    (r"(?s)\"layers\".*", '"layers": []}', "layers is []; expected a non-empty list"),
    ('"hidden": 160,', "", '"hidden" is missing'),
    ('"hidden": 160', '"hidden": "160"', "hidden is '160'; expected an int"),
    ('"top_k": 2', '"top_k": 99', "top_k is 99"),
    ('"bfloat16"', '"float32"', "dtype is 'float32'"),
    ('"64"', '"-64"', "a batch size is '-64'"),
    ("109.26", "NaN", "generic takes nan at 1 tokens"),
    ("109.26", "null", "generic takes None at 1 tokens"),
    ('"hidden": 160', '"hidden": 320', "has no times for 4 of 4 experts with hidden 160"),
    ('"mxfp4"', '"nvfp4"', "has no times for"),
    ('"native"', '"fp8"', "has no times for"),
]


@pytest.mark.parametrize(("old", "new", "message"), SPOILED, ids=[each[2] for each in SPOILED])
def test_a_stale_or_damaged_file_is_refused_by_name(stored, tmp_path, old, new, message):
    path = tmp_path / "spoiled.json"
    path.write_text(re.sub(old, new, STORED.read_text()))
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))} .*{re.escape(message)}"):
        stored.tuned(path)


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_that_refuses_these_experts_is_passed_over(device, tmp_path, monkeypatch):
    if device == "cpu":  # Its kernels take any experts, so it is given a row that the library refuses.
        real = _devices.kernel_names
        monkeypatch.setattr(_devices, "kernel_names", lambda device: ["picky", *real(device)])
    problem = Case("fp32").build(device)
    experts, accepting = problem.experts, _applicable(problem.experts)
    refusing = [each for each in _devices.kernel_names(experts.device) if each not in accepting]
    if not refusing:
        pytest.skip("every kernel runs here")
    times = {3: {refusing[0]: 1} | dict.fromkeys(accepting, 3) | {accepting[-1]: 2}}
    layer, path = LayerTimes(experts._shape(), 2, "bfloat16", times), tmp_path / "other.json"
    path.write_bytes(Tuning("", Environment.of(experts.device), [layer]).to_json())
    rows = problem._replace(experts=experts.tuned(path)).rows(slice(3))
    text = str(turnout.explain(rows.experts, 3, 2))
    assert f"forces {accepting[-1]}" in text
    assert f"refuse these experts: {refusing[0]}" in text
    assert_accurate(turnout.moe(*rows), oracle.moe(*rows), experts)


def test_what_is_no_file(tmp_path):
    experts = CASE.build("cpu").experts
    with pytest.raises(FileNotFoundError, match=r"none\.json"):
        experts.tuned(tmp_path / "none.json")
    with pytest.raises(TypeError, match="tuning is of type dict"):
        experts.tuned({})


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoint_with_a_shared_expert(tune, forced, tmp_path, device):
    pytest.importorskip("transformers")
    from models.support import make_model

    folder = tmp_path / "[red]model"
    make_model("deepseek_v3").save_pretrained(folder)
    result, path = tune(folder, "-t", "1,8", device=device)
    assert result.exit_code == 0, result.exception
    assert str(folder) in result.stdout
    (layer,) = json.loads(path.read_text())["layers"]
    assert (layer["shape"]["experts"], layer["top_k"]) == (13, 4)
    times = layer["microseconds"]["8"]
    fastest = min(times, key=times.get)

    model = turnout.from_pretrained(folder, device=device, tuning=path)
    model(torch.arange(8, device=device)[None])
    assert forced[-1] == fastest
    with pytest.raises(ValueError, match=r"has no times for top-4 in torch\.float16"):
        turnout.from_pretrained(folder, device=device, dtype="float16", tuning=path)
    make_model("deepseek_v3").bfloat16().save_pretrained(folder)
    assert f"forces {fastest}" in str(turnout.load_layer(folder, 1, device=device, tuning=path).explain(8))
    arguments = ["explain", str(folder), "-t", "8", "--device", device, "--tuning", str(path)]
    assert f"forces {fastest}" in CliRunner().invoke(app, arguments).stdout
    with pytest.raises(
        ValueError, match="has no times for 13 of 13 experts with hidden 128, intermediate 64"
    ):
        turnout.load_layer(folder, 1, device=device, tp=(0, 2), tuning=path)


def test_tuned_experts_that_the_first_release_pickled_open_whole(monkeypatch):
    monkeypatch.setattr(_devices, "model_name", lambda device: "AMD EPYC")
    stored = torch.load(STORED.with_name("tuned-experts-first-release.pt"), weights_only=False)
    experts = stored["experts"]
    assert torch.equal(experts.gate_up.dequantize(), stored["gate_up"])
    assert torch.equal(experts.down.dequantize(), stored["down"])
    assert torch.equal(experts.down_bias, stored["down_bias"])
    assert "stored.json forces generic" in str(turnout.explain(experts, 4, 2))
