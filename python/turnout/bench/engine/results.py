"""What is timed in an engine, what came of it, and their JSON."""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

from turnout import _native
from turnout.bench.files import write_whole
from turnout.bench.report import FORMAT_VERSION

STOCK, TURNOUT = "stock", "turnout"
ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
# Near ties make right configurations differ: on gpt-oss-120b, two of stock's own back ends agree in only
# 51% of the tokens. Unrelated models agree in none.
_LEAST_SAME_TOKENS = 0.25


@dataclasses.dataclass(frozen=True)
class Workload:
    batches: list[int]
    prefills: list[int]
    input_len: int
    output_len: int


@dataclasses.dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    value: float

    def speed_over(self, other: "Figure") -> float:
        return self.value / other.value if self.unit == "tokens/s" else other.value / self.value


@dataclasses.dataclass(frozen=True)
class Layers:
    """Those of one kind that run on one back end."""

    kind: str
    backend: str
    turnout: bool
    names: list[str]


@dataclasses.dataclass(frozen=True)
class Agreement:
    """Of greedy tokens with stock's, wherever both had the same context."""

    positions: int
    same_tokens: float
    mean_difference: float | None
    """Between the log-probabilities of the same tokens."""


@dataclasses.dataclass
class Run:
    """One configuration's process. It fills in the fields as it goes."""

    turnout: bool
    arguments: str = ""
    error: str | None = "It did not finish."
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    device: str = ""
    card: str = ""
    """Tells two cards of one model apart."""
    layers: list[Layers] = dataclasses.field(default_factory=list)
    calls: dict[str, int] = dataclasses.field(default_factory=dict)
    """Of Turnout's operations, during start-up and the check."""
    figures: list[Figure] = dataclasses.field(default_factory=list)
    tokens: list[list[int]] = dataclasses.field(default_factory=list)
    logprobs: list[list[float]] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{TURNOUT if self.turnout else STOCK} {self.arguments}".strip()

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Run":
        run = cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})
        run.layers = [Layers(**each) for each in stored["layers"]]
        run.figures = [Figure(**each) for each in stored["figures"]]
        return run

    def check_dispatch(self) -> None:
        layers = sum(len(each.names) for each in self.layers if each.turnout)
        calls = sum(self.calls.values())
        if not (layers and calls) if self.turnout else layers or calls:
            raise RuntimeError(
                f"{self.name} has {layers} layers on Turnout and made {calls} calls to it; "
                f"expected {'some' if self.turnout else 'none'}."
            )


@dataclasses.dataclass
class Comparison:
    model: str
    model_layers: int
    all_layers: bool
    """False for a flagship's rank, and for a model that was given another number of layers."""
    workload: Workload
    arguments: str
    """The engine's, in every configuration."""
    runs: list[Run] = dataclasses.field(default_factory=list, compare=False)
    engine: str = "vllm"

    @property
    def stock(self) -> Run | None:
        return next((run for run in self.runs if run.name == STOCK), None)

    def speeds(self, run: Run) -> dict[str, float]:
        """Over stock's, for each figure that both have."""
        if self.stock is None or run is self.stock:
            return {}
        base = {figure.name: figure for figure in self.stock.figures}
        return {each.name: each.speed_over(base[each.name]) for each in run.figures if each.name in base}

    def agreement(self, run: Run) -> Agreement | None:
        stock = self.stock
        if stock is None or run is stock or not (run.tokens and stock.tokens):
            return None
        positions, differences = 0, []
        # A run that was cut short has fewer requests.
        for request in zip(run.tokens, stock.tokens, run.logprobs, stock.logprobs, strict=False):
            for token, stock_token, logprob, stock_logprob in zip(*request, strict=True):
                positions += 1
                if token != stock_token:
                    break
                differences.append(abs(logprob - stock_logprob))
        mean = statistics.fmean(differences) if differences else None
        return Agreement(positions, len(differences) / positions, mean)

    def agrees(self, run: Run) -> bool:
        agreement = self.agreement(run)
        return agreement is None or agreement.same_tokens >= _LEAST_SAME_TOKENS


def write_json(path: Path, comparisons: list[Comparison]) -> None:
    """The document of `turnout bench`, with one more list."""

    def run_fields(comparison: Comparison, run: Run) -> dict[str, Any]:
        agreement = comparison.agreement(run)
        return {
            "name": run.name,
            "speed_over_stock": comparison.speeds(run),
            "agreement": agreement and dataclasses.asdict(agreement),
            "agrees": comparison.agrees(run),
        } | dataclasses.asdict(run)

    started = next((run for each in comparisons for run in each.runs if run.device), Run(turnout=False))
    document = {
        "format_version": FORMAT_VERSION,
        "turnout": _native.__version__,
        "torch": started.versions.get("torch"),
        "machine": {"name": started.device},
        "layers": [],
        "attention": [],
        "models": [],
        "engines": [
            {
                "engine": each.engine,
                **dataclasses.asdict(each),
                "runs": [run_fields(each, r) for r in each.runs],
            }
            for each in comparisons
        ],
    }
    write_whole(path, json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> list[Comparison]:
    try:
        return [
            Comparison(
                each["model"],
                each["model_layers"],
                each["all_layers"],
                Workload(**each["workload"]),
                each["arguments"],
                [Run.of(run) for run in each["runs"]],
                each["engine"],
            )
            for each in json.loads(path.read_bytes())["engines"]
        ]
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            f"--json is {str(path)!r}; expected a file from `turnout bench-vllm` or `bench-sglang`."
        ) from None
