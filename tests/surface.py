"""Writes surface.txt: the public Python, command-line and C++ surface, one promise to a line."""

import dataclasses
import enum
import inspect
import re
import typing
from pathlib import Path

import typer

import turnout
import turnout.integrations.aiter
from turnout.cli import app

PINNED = Path(__file__).with_name("surface.txt")
HEADERS = Path(__file__).parents[1] / "include" / "turnout"


def _parameters(name, function):
    yield f"{name}()"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = place if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
        yield f"{name}({where}: {each.replace(annotation=each.empty)})"


def _members(name, cls):
    yield from _parameters(name, cls)
    fields = [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in sorted(
        each for each in {*vars(cls), *fields} if not each.startswith("_") and each != "extra_repr"
    ):
        value = getattr(cls, member, None)
        yield from (
            _parameters(f"{name}.{member}", value) if inspect.isroutine(value) else [f"{name}.{member}"]
        )


def _python(module):
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if isinstance(value, enum.EnumType):
            yield from (f"{path}.{key} = {each.value!r}" for key, each in value.__members__.items())
        else:
            describe = _members if inspect.isclass(value) else _parameters
            yield from describe(path, value) if callable(value) else [path]


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    if isinstance(annotation, enum.EnumType):
        return [each.value for each in annotation]
    return [choice for each in typing.get_args(annotation) for choice in _choices(each)]


def _command_line():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        annotations = typing.get_type_hints(command.callback)
        for each in sorted(command.params, key=lambda each: each.opts[0] if each.opts[0][0] == "-" else ""):
            for spelling in each.opts + each.secondary_opts:
                yield f"$ turnout {name} {spelling}: {'required' if each.required else repr(each.default)}"
            for choice in sorted(_choices(annotations[each.name])):
                yield f"$ turnout {name} {each.opts[0]} {choice}"


def declarations(text):
    """Without comments, private parts and long bodies. Each enumerator or parameter gets a line."""
    text = re.sub(r"//.*|^#.*", "", text, flags=re.MULTILINE)
    text = re.sub(r"^ private:.*?^};", "};", text, flags=re.MULTILINE | re.DOTALL)
    text = re.sub(r"^(\w[^\n]*\)) \{$.*?^\}$", r"\1;", text, flags=re.MULTILINE | re.DOTALL)
    pieces = re.split(r"[;,{}]|\)(?=\s*(?:const\s*)?;)", " ".join(text.split()))
    return [each.strip() for each in pieces if each.strip()]


def _cpp():
    for header in sorted(HEADERS.glob("*.h")):
        yield from (f"{header.name}: {each}" for each in declarations(header.read_text()))


def lines():
    return [*_python(turnout), *_python(turnout.integrations.aiter), *_command_line(), *_cpp()]


def broken(pinned, current):
    """The pinned lines that are gone or out of order. Additions break nothing."""
    missing, start = [], 0
    for line in pinned:
        if line in current[start:]:
            start = current.index(line, start) + 1
        else:
            missing.append(line)
    return missing


if __name__ == "__main__":
    PINNED.write_text("\n".join(lines()) + "\n")
