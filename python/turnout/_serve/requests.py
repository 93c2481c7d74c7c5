"""The bodies of OpenAI's requests. A field is applied, is one that cannot change an answer, or is refused."""

import codecs
import inspect
from typing import Annotated, Any, Literal, Self

import pydantic
import pydantic_core
import transformers
from pydantic import BeforeValidator, Field

from turnout._serve.errors import ApiError, invalid
from turnout._serve.interface import MAX_LOGPROBS

_IGNORED = frozenset(
    (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "priority"),
    )
)
# Fields that the server does not apply, each with the value that changes nothing.
_NEUTRAL = {
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "use_beam_search": False,
    "length_penalty": 1,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "add_generation_prompt": True,
    "continue_final_message": False,
    "return_token_ids": False,
    "bad_words": [],
    "functions": [],
    "function_call": "none",
}
# The arguments of apply_chat_template itself. Its `documents` does reach the template.
_RESERVED = {
    *inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters,
    *("conversations", "messages"),
} - {"documents"}

# Some templates' time grows with the square of this.
_MAX_MESSAGES = 2048
_MAX_LISTED_TOKENS = 1024

_Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
# Unlike `FailFast()`, this can be hashed, which Python 3.11 needs of the members of a union.
_FAIL_FAST = Field(fail_fast=True)
_Tokens = Annotated[list[int], _FAIL_FAST]


class _Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="ignore", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {key: value for key, value in body.items() if value is not None}


class _StreamOptions(_Object):
    include_usage: bool | None = None
    continuous_usage_stats: bool = False


class _JsonSchema(_Object):
    definition: dict[str, Any] = Field({}, alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("json_schema is missing; expected an object with a schema")
        return self

    def answer_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


def _few_biases(biases: Any) -> Any:
    """Before pydantic makes an error for each entry."""
    if isinstance(biases, dict) and len(biases) > _MAX_LISTED_TOKENS:
        raise ValueError(f"there are {len(biases)} tokens; expected at most {_MAX_LISTED_TOKENS}")
    return biases


class Request(_Object):
    model_config = pydantic.ConfigDict(extra="allow")

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Fraction | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: _Fraction = 0
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1
    logit_bias: Annotated[
        dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]],
        BeforeValidator(_few_biases),
    ] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=16),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = []
    stop_token_ids: Annotated[_Tokens, Field(max_length=_MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    response_format: _ResponseFormat = _ResponseFormat()
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            fields = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), cache_strings="keys")
        except ValueError as error:
            raise ApiError(400, f"The body is not a JSON object: {error}.", code="invalid_json") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "The body is not a JSON object.", code="invalid_json")
        try:
            request = cls.model_validate(fields)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"]))
            code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
            raise invalid(param, f"{param}: {first['msg'].removeprefix('Value error, ')}.", code) from None
        for name, value in (request.model_extra or {}).items():
            if name in _IGNORED or (name, value) in (("best_of", request.n), *_NEUTRAL.items()):
                continue
            expected = f"only {_NEUTRAL[name]!r} is supported" if name in _NEUTRAL else "it is not supported"
            raise invalid(name, f"{name}: {expected}.", "unsupported_parameter")
        return request


def _listed(prompt: Any) -> Any:
    is_list_of_prompts = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_list_of_prompts else [prompt]
    for each in prompts:
        if not isinstance(each, str) and not (isinstance(each, list) and set(map(type, each)) <= {int}):
            raise ValueError("expected a text, a list of token ids, or a list of either")
    return prompts


class Completion(Request):
    prompt: Annotated[list[str | _Tokens], BeforeValidator(_listed)]
    echo: bool = False
    logprobs: Annotated[_Logprobs | None, BeforeValidator(lambda n: None if n is False else n)] = None
    top_logprobs: Literal[0] = 0


class _Called(_Object):
    name: str
    arguments: str | dict[str, Any] = ""

    @pydantic.field_validator("arguments", mode="before")
    @classmethod
    def _one_error(cls, arguments: Any) -> Any:
        if not isinstance(arguments, str | dict):
            raise ValueError("expected a valid string or an object")
        return arguments


class _ToolCall(_Object):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class _Part(_Object):
    """Its text is under the name of its type."""

    type: Literal["text", "refusal", "thinking"]
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None

    @pydantic.model_validator(mode="after")
    def _has_text(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"{self.type} is missing; expected a string")
        return self


class Message(_Object):
    """Fields that are not named here reach the template as they are."""

    model_config = pydantic.ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Annotated[list[_Part], _FAIL_FAST] | None,
        BeforeValidator(lambda text: [{"type": "text", "text": text}] if isinstance(text, str) else text),
    ] = None
    name: str | None = None
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    thinking: str = ""
    tool_calls: Annotated[list[_ToolCall], _FAIL_FAST] = []
    function_call: _Called | None = None
    tool_call_id: str | None = None

    def thoughts(self) -> str:
        """Servers name the reasoning differently, and some give it under two names."""
        parts = [part.thinking for part in self.content or () if part.type == "thinking"]
        named = dict.fromkeys((self.reasoning_content, self.reasoning, self.thinking, *parts))
        return "\n".join(filter(None, named))

    @pydantic.model_validator(mode="after")
    def _can_be_read(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"content is missing; expected it of a {self.role} message")
        others = self.model_extra or {}
        if others.get("audio"):
            raise ValueError("audio is not supported; expected text")
        for name in ("reasoning_details", "thinking_blocks"):
            if others.get(name) and not self.thoughts():
                raise ValueError(f"{name} is not supported; expected its text as reasoning_content")
        return self


class _Function(_Object):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] = {}


class _Tool(_Object):
    type: Literal["function"]
    function: _Function


def _as_written(tool: Any) -> Any:
    """A template writes out a tool's fields in the client's order."""
    _Tool.model_validate(tool)
    return tool | {"function": {key: value for key, value in tool["function"].items() if value is not None}}


class _Named(_Object):
    name: str


class _Allowed(_Object):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], _FAIL_FAST]


class _ToolChoice(_Object):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: _Named | None = None
    allowed_tools: _Allowed | None = None

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> Self:
        if getattr(self, self.type, True) is None:
            raise ValueError(f"{self.type} is missing; expected an object")
        return self

    def names(self) -> list[str] | None:
        """The tools that may be called, or None for all."""
        if self.type == "function" and self.function:
            return [self.function.name]
        if self.type == "allowed_tools" and self.allowed_tools:
            return [tool.function.name for tool in self.allowed_tools.tools]
        return [] if self.type == "none" else None

    def requires_call(self) -> bool:
        mode = self.allowed_tools.mode if self.type == "allowed_tools" and self.allowed_tools else self.type
        return mode in ("required", "function")


class Chat(Request):
    messages: Annotated[list[Message], Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[Annotated[dict[str, Any], BeforeValidator(_as_written)]], _FAIL_FAST] = []
    tool_choice: Annotated[
        _ToolChoice, BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice)
    ] = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _Logprobs = 0
    echo: Literal[False] = False
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @pydantic.field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if reserved := [name for name in variables if name in _RESERVED]:
            raise ValueError(f"{reserved[0]} is not a variable of the template")
        return variables
