"""The bodies of OpenAI's responses, whole and as server-sent events."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import to_json

from turnout._serve.calls import ToolCall
from turnout._serve.choice import Scored, Step
from turnout._serve.generation import Generation
from turnout._serve.requests import Chat, Request
from turnout._serve.vocabulary import Vocabulary

# JSON has no infinity. OpenAI writes this in its place.
_NEVER = -9999.0

Json = dict[str, Any]


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


class Writer:
    def __init__(self, request: Request, generation: Generation, vocabulary: Vocabulary, model: str) -> None:
        self._generation, self._vocabulary = generation, vocabulary
        self._options, self._is_chat = request.stream_options, isinstance(request, Chat)
        self._has_logprobs = generation.choices[0].job.sampling.logprobs is not None
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._heading = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> bytes:
        sums = [Step() for _ in self._generation.choices]
        async for steps in self._generation.steps():
            for index, step in steps:
                total = sums[index]
                total.content += step.content
                total.reasoning += step.reasoning
                total.calls += step.calls
                total.scored += step.scored
                total.finish_reason = step.finish_reason
        choices = [self._choice(index, total) for index, total in enumerate(sums)]
        for choice, total in zip(choices, sums, strict=True):
            if self._is_chat:
                content = None if total.calls and not total.content else total.content
                choice["message"] = {"role": "assistant", "content": content, "refusal": None}
                if total.reasoning:
                    choice["message"]["reasoning_content"] = total.reasoning
                if total.calls:
                    choice["message"]["tool_calls"] = list(map(_call, total.calls))
        return to_json({**self._heading, "choices": choices, "usage": self._generation.usage()})

    async def stream(self) -> AsyncIterator[bytes]:
        """An event for each token, and one write for all the events that are ready."""
        count = running = len(self._generation.choices)
        if self._is_chat:
            role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            yield b"".join(self._chunk([{"index": index, **role}]) for index in range(count))
        async for steps in self._generation.steps():
            events = []
            for index, step in steps:
                choice = self._choice(index, step)
                if self._is_chat:
                    choice["delta"] = self._delta(index, step)
                    if not (choice["delta"] or step.scored or step.finish_reason):
                        continue
                running -= step.finish_reason is not None
                # A client that did not ask for usage may not expect a chunk with no choices.
                events.append(self._chunk([choice], not running and self._options.include_usage is None))
            if events:
                yield b"".join(events)
        yield (self._chunk([], with_usage=True) if self._options.include_usage else b"") + event(b"[DONE]")

    def _chunk(self, choices: list[Json], with_usage: bool = False) -> bytes:
        chunk = {**self._heading, "choices": choices}
        if with_usage or self._options.continuous_usage_stats:
            chunk["usage"] = self._generation.usage()
        elif self._options.include_usage:
            chunk["usage"] = None
        return event(to_json(chunk, ensure_ascii=True))  # Some clients end a line at U+2028.

    def _choice(self, index: int, step: Step) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": step.finish_reason}
        if not self._is_chat:
            choice["text"] = step.content
        if self._has_logprobs:
            choice["logprobs"] = (self._chat_logprobs if self._is_chat else self._text_logprobs)(step.scored)
        return choice

    def _delta(self, index: int, step: Step) -> Json:
        delta: Json = {"content": step.content} if step.content else {}
        if step.reasoning:
            delta["reasoning_content"] = step.reasoning
        if step.calls:
            ids = self._generation.choices[index].call_ids
            delta["tool_calls"] = [{"index": ids.index(call.id), **_call(call)} for call in step.calls]
        return delta

    def _chat_logprobs(self, scored: list[Scored]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            label, spelling = self._vocabulary.label(token), self._vocabulary.bytes_of(token)
            return {"token": label, "logprob": max(logprob, _NEVER), "bytes": list(spelling)}

        content = [
            entry(token, logprobs.logprob) | {"top_logprobs": [entry(*other) for other in logprobs.top]}
            for token, logprobs, _, is_end in scored
            if logprobs and not is_end
        ]
        return {"content": content, "refusal": None}

    def _text_logprobs(self, scored: list[Scored]) -> Json:
        """With the end token: lm_eval drops the last entry unseen."""
        label = self._vocabulary.label

        def top(each: Scored) -> dict[str, float] | None:
            if each.logprobs is None:
                return None
            found: dict[str, float] = {}
            for token, logprob in (*each.logprobs.top, (each.token, each.logprobs.logprob)):
                found.setdefault(label(token), max(logprob, _NEVER))
            return found

        return {
            "tokens": [label(each.token) for each in scored],
            "token_logprobs": [each.logprobs and max(each.logprobs.logprob, _NEVER) for each in scored],
            "top_logprobs": list(map(top, scored)),
            "text_offset": [each.offset for each in scored],
        }


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
