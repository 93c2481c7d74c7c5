"""The bodies of OpenAI's requests. A field is applied, or taken only at the value that changes nothing."""

import contextlib
import json
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Empty = Annotated[dict[str, Any], Field(max_length=0)]
_Zero = Annotated[float, Field(ge=0, le=0)]
# These are arguments of apply_chat_template itself, and no variables of a template.
_RESERVED = (
    *("self", "conversation", "conversations", "messages", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "padding", "truncation", "max_length", "return_tensors"),
    *("return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
)


class _Part(pydantic.BaseModel):
    """Clients send back whole messages, with fields that only their own libraries know."""

    model_config = pydantic.ConfigDict(strict=True, extra="ignore")


class Request(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    model: str | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[_Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[Literal["include_usage"], bool] = {}
    user: str | None = None
    metadata: dict[str, Any] = {}
    n: Literal[1] = 1
    frequency_penalty: _Zero = 0
    presence_penalty: _Zero = 0
    repetition_penalty: Annotated[float, Field(ge=1, le=1)] = 1
    top_k: Literal[-1, 0] = -1
    min_p: _Zero = 0
    logit_bias: _Empty = {}
    logprobs: Literal[False] = False
    top_logprobs: Literal[0] = 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, body: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in body.items() if value is not None}

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class Completion(Request):
    prompt: str | list[int]
    best_of: Literal[1] = 1
    echo: Literal[False] = False

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise ValueError(f"there are {len(prompt)} prompts; expected one for each request")
        return prompt[0]


class _Arguments(dict[str, Any]):
    """Most chat templates take a call's arguments as a mapping. DeepSeek's add them to a string."""

    def __radd__(self, text: str) -> str:
        return text + json.dumps(self, ensure_ascii=False)


def _read_arguments(text: str) -> _Arguments | str:
    """Any but a JSON object stay as they are: the server itself passes on whatever the model wrote."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text or "{}"), dict):
            return _Arguments(arguments)
    return text


class _Called(_Part):
    name: str
    arguments: str


class _ToolCall(_Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class _Text(_Part):
    type: Literal["text"]
    text: str


class _Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Text] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _in_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @pydantic.model_validator(mode="after")
    def _says_something(self) -> "_Message":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"content is missing; expected it of a {self.role} message")
        return self

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        message["content"] = "\n".join(part.text for part in self.content or ())
        # Templates that do not know this role drop the message, and gpt-oss's treats the two alike.
        message["role"] = "system" if self.role == "developer" else self.role
        if self.tool_calls:
            message["tool_calls"] = [call.model_dump() for call in self.tool_calls]
            for call in message["tool_calls"]:
                call["function"]["arguments"] = _read_arguments(call["function"]["arguments"])
        if self.reasoning_content and not message["content"]:
            message["thinking"] = self.reasoning_content
        return message


class _Function(_Part):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None


class _Tool(_Part):
    type: Literal["function"]
    function: _Function


class Chat(Request):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    max_completion_tokens: _Count | None = None
    reasoning_effort: Literal["low", "medium", "high"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    parallel_tool_calls: Literal[True] = True
    response_format: dict[Literal["type"], Literal["text"]] = {}
    store: Literal[False] = False

    @pydantic.field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if reserved := [name for name in variables if name in _RESERVED]:
            raise ValueError(f"{reserved[0]} is not a variable of the template")
        return variables

    def offered_tools(self) -> list[dict[str, Any]]:
        return [tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice == "auto"]

    def template_variables(self) -> dict[str, Any]:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return self.chat_template_kwargs | effort
