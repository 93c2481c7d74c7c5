"""One answer as it grows: from the engine's tokens to content, reasoning and calls, up to a stop string."""

import secrets
import string
from typing import NamedTuple

from turnout._serve.calls import ToolCall
from turnout._serve.errors import ApiError
from turnout._serve.interface import Logprobs, Output
from turnout._serve.jobs import Job
from turnout._serve.parser import Delta, Reasoning
from turnout._serve.vocabulary import TextStream, Vocabulary


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs | None
    """None for a prompt's first token."""
    offset: int
    """Where the token starts in the choice's text."""
    is_end: bool = False


class Step:
    """What one token adds to a choice."""

    def __init__(self) -> None:
        self.content = ""
        self.reasoning = ""
        self.calls: list[ToolCall] = []
        self.scored: list[Scored] = []
        self.finish_reason: str | None = None


class Choice:
    def __init__(
        self, job: Job, stop: list[str], vocabulary: Vocabulary, end_tokens: frozenset[int], continues: bool
    ) -> None:
        """With `continues`, the text follows the prompt's."""
        self.job = job
        self.tokens = 0
        self.cached_tokens = 0
        self.call_ids: list[str] = []
        self.is_over = False
        self._stop, self._vocabulary, self._end_tokens = stop, vocabulary, end_tokens
        self._stop_starts = {each[0] for each in stop}
        self._parser = job.parser() if job.parser else None
        self._text = TextStream(vocabulary, continues, keep_special=self._parser is not None)
        self._held = ""
        self._offset = len(job.echo or "")

    def take(self, output: Output) -> Step:
        if output.finish_reason == "error":
            raise ApiError(500, str(output.error), code="generation_failed")
        step = Step()
        if not self.tokens:
            self.cached_tokens = output.cached_tokens
            self._echo(output, step)
        if output.token is not None:
            self.tokens += 1
            is_end = output.finish_reason == "stop" or output.token in self._end_tokens
            text = "" if is_end else self._text.step(output.token)
            if output.logprobs is not None:
                step.scored.append(Scored(output.token, output.logprobs, self._offset, is_end))
            self._offset += len(text)
            self._write(text, step, output.token in self._vocabulary.control_ids)
        if output.finish_reason and not step.finish_reason:
            self._write(self._text.rest(), step)
            if self._parser:
                self._add(self._parser.finish(whole=output.finish_reason == "stop"), step)
            step.content += self._held
            step.finish_reason = step.finish_reason or output.finish_reason
        if step.finish_reason == "stop" and self.call_ids:
            step.finish_reason = "tool_calls"
        self.is_over = step.finish_reason is not None
        return step

    def _echo(self, output: Output, step: Step) -> None:
        step.content = self.job.echo or ""
        if self.job.sampling.logprobs is not None and output.prompt_logprobs is not None:
            text, offset = TextStream(self._vocabulary, keep_special=True), 0
            for token, logprobs in zip(self.job.prompt, [None, *output.prompt_logprobs], strict=True):
                step.scored.append(Scored(token, logprobs, offset))
                piece = text.step(token)
                # A token that the tokenizer added, such as BOS, is not in the text.
                offset += len(piece) if step.content.startswith(piece, offset) else 0

    def _write(self, text: str, step: Step, is_control: bool = False) -> None:
        if text:
            self._add(self._parser.feed(text, is_control) if self._parser else [text], step)

    def _add(self, deltas: list[Delta], step: Step) -> None:
        for delta in deltas:
            if step.finish_reason:
                return
            if isinstance(delta, ToolCall):
                self._add_call(delta, step)
            elif isinstance(delta, Reasoning):
                step.reasoning += delta
            elif self._stop and self.tokens >= self.job.sampling.min_tokens:
                self._add_up_to_stop(delta, step)
            else:
                step.content += delta

    def _add_call(self, call: ToolCall, step: Step) -> None:
        if not call.id or call.id in self.call_ids:
            # Mistral's templates take back only ids of nine letters and digits.
            call = call._replace(id="".join(secrets.choice(string.ascii_letters) for _ in range(9)))
        self.call_ids.append(call.id)
        step.calls.append(call)
        step.content, self._held = step.content + self._held, ""
        if self.job.one_call:
            step.finish_reason = "stop"

    def _add_up_to_stop(self, text: str, step: Step) -> None:
        """Holds back what may be the start of a stop string."""
        held = self._held + text
        if found := [held.index(stop) for stop in self._stop if stop in held]:
            step.content, self._held, step.finish_reason = step.content + held[: min(found)], "", "stop"
            return
        starts = (start for start, character in enumerate(held) if character in self._stop_starts)
        open_ends = (start for start in starts if any(stop.startswith(held[start:]) for stop in self._stop))
        safe = next(open_ends, len(held))
        step.content, self._held = step.content + held[:safe], held[safe:]
