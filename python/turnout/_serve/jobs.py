"""From a request's body to prompts in tokens, and to how their answers are drawn and read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from turnout._serve import conversation, formats
from turnout._serve.calls import Schemas
from turnout._serve.errors import ApiError, invalid
from turnout._serve.grammars import Grammars, Lark, Matcher
from turnout._serve.interface import Engine, Sampling
from turnout._serve.limits import Budget, Limits
from turnout._serve.parser import Parser, own_template
from turnout._serve.prompts import ChatPrompt, Prompts
from turnout._serve.requests import Chat, Completion, Request
from turnout._serve.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class Job:
    """One prompt of a request."""

    prompt: list[int]
    sampling: Sampling
    grammar: Matcher | None = None
    parser: Callable[[], Parser] | None = None
    echo: str | None = None
    one_call: bool = False


class Jobs:
    """One thread at a time may use it. Its methods raise ApiError."""

    def __init__(
        self, engine: Engine, vocabulary: Vocabulary, generation_config: Any, name: str, limits: Limits
    ) -> None:
        self._engine, self._vocabulary, self._defaults = engine, vocabulary, generation_config
        self._name, self._limits = name, limits
        self._prompts = Prompts(vocabulary, limits.prompt_characters)
        self._grammars = Grammars(vocabulary, engine)
        self._dialect = conversation.find_dialect(vocabulary.tokenizer, vocabulary.template)
        self.choices = Budget("choices", limits.choices)
        self.tokens = Budget("prompt tokens", limits.all_prompt_tokens)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"model is {name!r}; expected {self._name!r}, the one served here."
            raise ApiError(404, message, "model", "model_not_found")

    def check_room(self, choices: int = 1) -> None:
        """For one more prompt of any length, since this one's is not known yet."""
        self.choices.check(choices)
        self.tokens.check(self._engine.context)

    def completion(self, body: bytes) -> tuple[Request, list[Job]]:
        request = Completion.read(body)
        self.check_model(request.model)
        self.check_room(request.n * len(request.prompt))
        grammar = self._grammar(request, None, "", {})
        jobs = []
        for prompt in request.prompt:
            tokens = prompt
            if isinstance(tokens, str):
                self._check_text(tokens, "prompt")
                tokens = list(self._vocabulary.tokenizer.encode(tokens, verbose=False))
            sampling = self._sampling(request, tokens, "prompt", request.logprobs, request.echo)
            echo = None
            if request.echo:
                known = [token for token in tokens if token < self._vocabulary.size]
                echo = prompt if isinstance(prompt, str) else self._vocabulary.decode(known)
            jobs.append(Job(tokens, sampling, grammar, echo=echo))
        return request, jobs

    def chat(self, body: bytes) -> tuple[Request, list[Job]]:
        request = Chat.read(body)
        self.check_model(request.model)
        self.check_room(request.n)
        if not self._vocabulary.template:
            message = "The model has no chat template. Use /v1/completions, or serve it with --chat-template."
            raise invalid("messages", message)
        if request.top_logprobs and not request.logprobs:
            raise invalid("top_logprobs", "top_logprobs: expected logprobs to be true.")
        tools = conversation.tools(request)
        prompt = self._chat_prompt(request, tools)
        logprobs = request.top_logprobs if request.logprobs else None
        sampling = self._sampling(request, prompt.tokens, "messages", logprobs, echo=False)

        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
        if names := request.tool_choice.names():
            schemas = {name: schemas[name] for name in names}
        format, prefill = formats.find(prompt.text, self._vocabulary.template)
        one_call = not request.parallel_tool_calls or request.tool_choice.type == "function"
        must_call = request.tool_choice.requires_call()
        grammar = self._grammar(request, format, prefill, schemas, must_call, one_call)
        if grammar and schemas:
            format = format or formats.BARE

        vocabulary, parser = self._vocabulary, None
        # transformers' parser types an argument between tags without following `$ref` or `enum`, and its
        # pattern for Gemma's calls misses a name with a hyphen.
        is_not_json = format and format.syntax(vocabulary.template).body in ("tags", "literal")
        if not (is_not_json or (grammar and format)) and (
            own := own_template(vocabulary.tokenizer, prompt.text)
        ):
            parser = functools.partial(Parser, vocabulary, own, prompt.text, schemas, None)
        elif format:
            template = format.response_template(with_calls=bool(schemas))
            parser = functools.partial(Parser, vocabulary, template, prefill, schemas, format)
        return request, [Job(prompt.tokens, sampling, grammar, parser, one_call=one_call)]

    def _chat_prompt(self, request: Chat, tools: list[dict[str, Any]]) -> ChatPrompt:
        template = self._vocabulary.template
        try:
            return self._prompts.chat(
                conversation.messages(request, template, self._dialect),
                conversation.declared(tools, self._dialect),
                conversation.variables(request, self._dialect),
                check=lambda text: self._check_text(text, "messages"),
            )
        except ValueError as error:
            raise invalid("messages", str(error)) from None

    def _check_text(self, text: str, param: str) -> None:
        limit, context = self._limits.prompt_characters, self._engine.context
        if len(text) > limit:
            message = f"The prompt has {len(text)} characters; expected at most {limit}."
            raise ApiError(413, message, param, "context_length_exceeded")
        if self._prompts.exceeds(text, context):
            message = f"The prompt has more tokens than the context of {context}."
            raise invalid(param, message, "context_length_exceeded")

    def _sampling(
        self, request: Request, prompt: list[int], param: str, logprobs: int | None, echo: bool
    ) -> Sampling:
        """What the request leaves out comes from the model's generation config."""
        context, size = self._engine.context, self._engine.vocab_size
        limit = request.max_completion_tokens or request.max_tokens
        if limit == 0 and not echo:
            raise invalid("max_tokens", "max_tokens: expected at least 1, or echo.")
        if not prompt:
            raise invalid(param, "The prompt has no tokens; expected at least one.")
        if len(prompt) + _first(limit, 1) > context:
            asked = f" and max_tokens is {limit}" if limit else ""
            message = f"The prompt has {len(prompt)} tokens{asked}; expected room for the answer"
            raise invalid(param, f"{message} in a context of {context}.", "context_length_exceeded")
        if unknown := [token for token in prompt if not 0 <= token < size]:
            message = f"The prompt holds the token {unknown[0]}; expected 0 to {size - 1}."
            raise invalid(param, message)
        defaults = self._defaults
        temperature = _first(defaults.temperature, 1) if defaults.do_sample else 0
        top_k = _first(defaults.top_k, 0) if defaults.do_sample else 0
        # The engine takes max_tokens=0 only with the prompt's log probabilities.
        prompt_logprobs = _first(logprobs, 0) if limit == 0 else logprobs
        return Sampling(
            max_tokens=_first(limit, context - len(prompt)),
            temperature=float(_first(request.temperature, temperature)),
            top_p=float(_first(request.top_p, defaults.top_p, 1)),
            top_k=request.top_k if request.top_k > 0 else top_k,
            min_p=request.min_p,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            logit_bias=request.logit_bias,
            seed=request.seed,
            min_tokens=request.min_tokens,
            ignore_eos=request.ignore_eos,
            stop_token_ids=request.stop_token_ids,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs if echo else None,
        )

    def _grammar(
        self,
        request: Request,
        format: formats.Format | None,
        prefill: str,
        schemas: Schemas,
        must_call: bool = False,
        one_call: bool = False,
    ) -> Matcher | None:
        schema = request.response_format.answer_schema()
        if schema is None and not must_call:
            return None
        param = "tools" if must_call else "response_format"
        if request.min_tokens:
            message = "min_tokens: expected 0 with a JSON response_format or a required tool call."
            raise invalid("min_tokens", message)
        lark, layout = Lark(self._vocabulary), format or formats.BARE
        try:
            answers = []
            if schemas:
                answers.append(
                    lark.tool_calls(layout.syntax(self._vocabulary.template), schemas, not one_call)
                )
            if schema is not None and not must_call:
                answers.append(f"{lark.markup(layout.answer)} {lark.json(schema)}")
            reasoning = lark.reasoning(format, prefill) if format else ""
            return self._grammars.compile(lark.source(f"{reasoning} ({' | '.join(answers)})"))
        except ValueError as error:
            raise invalid(param, f"{param}: the schema cannot be enforced: {error}") from None


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)
