"""Messages for what is wrong in a document: the place, the cause and the remedy."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from planner.spec.jsonc import JsonFile, Place

_SHOWN = 5
_WANTED = {
    "model_type": "an object in {{ }}",
    "dict_type": "an object in {{ }}",
    "tuple_type": "a list in [ ]",
    "string_type": "text in double quotes",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "finite_number": "a finite number",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "a number"),
    "greater_than": "a number above {gt:g}",
    "greater_than_equal": "a number of at least {ge:g}",
    "less_than_equal": "a number of at most {le:g}",
    "literal_error": "{expected}",
}


class MistakeError(ValueError):
    """Raised by a validator that knows where, within its record, the fault lies."""

    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place = place


def suggest(word: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest of the known words, or lists them."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    if close:
        return f"Did you mean {by_lower[close[0]]!r}?"
    return f"Use one of: {', '.join(list(known)[:20])}{', ...' if len(known) > 20 else ''}."


def explain(error: ValidationError, model: type[BaseModel], source: JsonFile | None) -> str:
    """Describe a failed validation, with one line for each of the first few faults."""
    details = error.errors(include_url=False)
    # A mistyped key is also a missing one, and a list whose items failed is also too short.
    mistyped = {detail["loc"][:-1] for detail in details if detail["type"] == "extra_forbidden"}
    parents = {detail["loc"][:length] for detail in details for length in range(len(detail["loc"]))}
    details = [
        detail
        for detail in details
        if not (detail["type"] == "missing" and detail["loc"][:-1] in mistyped)
        and not (detail["type"] == "too_short" and detail["loc"] in parents)
    ]
    lines = []
    for detail in details[:_SHOWN]:
        place = (*detail["loc"], *getattr(detail.get("ctx", {}).get("error"), "place", ()))
        where = f"{source.path}, line {source.line_of(place)}" if source else f"The {model.__name__.lower()}"
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in place).lstrip(".")
        text = _describe(detail, model)
        lines.append(f"{where}{f', at {path}' if path else ''}: {text}{'' if text[-1] in '.?' else '.'}")
    if len(details) > _SHOWN:
        lines.append(f"And {len(details) - _SHOWN} more.")
    return "\n".join(lines)


def _describe(detail: Mapping[str, Any], model: type[BaseModel]) -> str:
    kind, context, place = detail["type"], detail.get("ctx", {}), detail["loc"]
    if kind == "value_error":
        return str(context["error"])
    if kind == "extra_forbidden":
        return f"this key is not known. {suggest(str(place[-1]), list(_fields_at(model, place[:-1])))}"
    if kind == "missing":
        return "this is missing. Add it"
    if kind == "too_long":
        return f"there are more entries than the limit of {context['max_length']}. Remove some"
    if kind == "too_short":
        return f"there are too few entries. Give at least {context['min_length']}"
    found = reprlib.repr(detail["input"])
    if kind in _WANTED:
        return f"{found} cannot be used. Write {_WANTED[kind].format(**context)}"
    return f"{found} cannot be used. {detail['msg']}"


def _fields_at(model: type[BaseModel], place: Place) -> dict[str, Any]:
    """The keys of the record at `place`, with their types."""
    fields = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    for index, step in enumerate(place):
        if isinstance(step, str) and (inner := _record_in(fields.get(step))):
            return _fields_at(inner, place[index + 1 :])
    return fields


def _record_in(annotation: Any) -> type[BaseModel] | None:
    if arguments := get_args(annotation):
        return next(filter(None, map(_record_in, arguments)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None
