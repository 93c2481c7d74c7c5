"""The requests that are sent to a running engine, and the figures that are made of their times."""

import dataclasses
import math
import random
import time
from collections.abc import Callable, Iterator

from turnout.bench.engine.results import Figure, Run, Workload

_CHECKED_REQUESTS = 32
_SHORT_ANSWER = 8
_DECODE_STEPS = 256
_REPEATS = 2

Answer = tuple[list[int], list[float]]
# Prompts, new tokens for each, and whether to be greedy. Only a greedy answer has log-probabilities.
Generate = Callable[[list[list[int]], int, bool], list[Answer]]


def context_of(workload: Workload) -> int:
    """Room for the longest request, in whole pages of any size."""
    decode = workload.input_len + max(workload.output_len, _SHORT_ANSWER)
    return (max([decode, *workload.prefills]) // 256 + 1) * 256


@dataclasses.dataclass
class Method:
    generate: Generate
    vocabulary: int
    workload: Workload
    run: Run
    clock: Callable[[], float] = time.perf_counter

    def __post_init__(self) -> None:
        # Every configuration draws the same prompts in the same order.
        self._random = random.Random(0)

    def check(self) -> None:
        """Records the answers that configurations are compared by. They also warm the engine up."""
        self._record(_CHECKED_REQUESTS, self.workload.input_len, _SHORT_ANSWER)
        for length in self.workload.prefills:
            self._record(1, length, 1)

    def figures(self) -> Iterator[Figure]:
        length, new = self.workload.input_len, self.workload.output_len
        for batch in self.workload.batches:
            self._seconds(batch, length, min(new, _SHORT_ANSWER))
            if batch == 1:
                steps = min(_DECODE_STEPS, new)
                first = self._best_seconds(length, 1)
                yield Figure("Batch 1", "tokens/s", steps / (self._best_seconds(length, steps + 1) - first))
            else:
                yield Figure(f"{batch} at once", "tokens/s", batch * new / self._seconds(batch, length, new))
        for length in self.workload.prefills:
            name = f"Prefill {length}" if length % 1024 else f"Prefill {length // 1024}k"
            yield Figure(name, "ms", 1e3 * self._best_seconds(length, 1))

    def _prompts(self, count: int, length: int) -> list[list[int]]:
        return [self._random.choices(range(self.vocabulary), k=length) for _ in range(count)]

    def _record(self, count: int, length: int, new: int) -> None:
        for tokens, logprobs in self.generate(self._prompts(count, length), new, True):
            if not all(map(math.isfinite, logprobs)):
                raise RuntimeError(f"After a prompt of {length}, the log-probabilities are {logprobs}.")
            self.run.tokens.append(tokens)
            self.run.logprobs.append(logprobs)

    def _best_seconds(self, length: int, new: int) -> float:
        return min(self._seconds(1, length, new) for _ in range(_REPEATS))

    def _seconds(self, count: int, length: int, new: int) -> float:
        prompts = self._prompts(count, length)
        start = self.clock()
        answers = self.generate(prompts, new, False)
        seconds = self.clock() - start
        for tokens, _ in answers:
            # Sampling from NaN gives one token over and over, which would also reach few experts.
            if len(tokens) != new or len(set(tokens)) <= min(new, self.vocabulary // 4) // 2:
                raise RuntimeError(
                    f"An answer has {len(tokens)} tokens, {len(set(tokens))} of them distinct; "
                    f"expected {new}, most of them distinct."
                )
        return seconds
