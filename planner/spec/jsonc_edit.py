"""Changes the value of a JSON file, and keeps its comments and all other text that the change does not touch."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from planner.compat import zip_strict
from planner.spec.jsonc import blanked, tokens, value_of


class _Member(NamedTuple):
    """An item of a list, or a key with its value."""

    start: int
    value: _Node
    comma: int | None
    """The offset of the one after it."""


class _Node(NamedTuple):
    start: int
    end: int
    members: list[_Member]


def _parse(spans: list[tuple[str, int, int]]) -> _Node:
    """Take one value from the end of a reversed list of tokens."""
    first, start, end = spans.pop()
    members = []
    while first in ("[", "{") and spans[-1][0] not in ("]", "}"):
        member_start = spans[-1][1]
        del spans[len(spans) - 2 * (first == "{") :]  # The key and its colon.
        value = _parse(spans)
        members.append(_Member(member_start, value, spans.pop()[1] if spans[-1][0] == "," else None))
    return _Node(start, spans.pop()[2] if first in ("[", "{") else end, members)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _erased(text: str, start: int, end: int) -> str:
    """The text with only the comments of a stretch, and without a line that this leaves empty."""
    rest = "".join(char for char, seen in zip_strict(text[start:end], blanked(text)[start:end]) if seen.isspace())
    before, after = text[:start] + rest * bool(rest.strip()), text[end:]
    if before.rstrip(" \t").endswith("\n") and after.lstrip(" \t\r").startswith("\n"):
        return before.rstrip(" \t") + after.partition("\n")[2]
    return before + after


def _without(text: str, node: _Node, index: int) -> str:
    member = node.members[index]
    if member.comma is not None:
        return _erased(text[: member.comma] + text[member.comma + 1 :], member.start, member.value.end)
    text = _erased(text, member.start, member.value.end)
    comma = node.members[index - 1].comma if index else None
    return text if comma is None else text[:comma] + text[comma + 1 :]


def _with(text: str, node: _Node, member: str) -> str:
    """Add a member after the last one and its comment, on a line of its own if the brackets are on different lines."""
    at, last = len(text[: node.end - 1].rstrip()), node.members[-1] if node.members else None
    line = text[: last.start if last else node.start].rpartition("\n")[2]
    indent = line[: len(line) - len(line.lstrip())] + "  " * (not last or bool(line.strip()))
    newline = "\r\n" if "\r\n" in text else "\n"
    gap = newline + indent if {"\n", "\r"} & set(text[node.start : node.end]) else " " * bool(last)
    text = text[:at] + gap + member + text[at:]
    return text[: last.value.end] + "," + text[last.value.end :] if last and last.comma is None else text


def _one_edit(text: str, node: _Node, old: Any, new: Any) -> str:
    """Take away the first difference between two values."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [index for index, key in enumerate(old) if key not in new]
        pairs = [(value, new.get(key)) for key, value in old.items()]
        added = [f"{_dump(key)}: {_dump(value)}" for key, value in new.items() if key not in old]
    elif isinstance(old, list) and isinstance(new, list):
        names = [each.get("name") for each in new if isinstance(each, dict)]
        gone = [index for index, each in enumerate(old) if isinstance(each, dict) and each.get("name") not in names]
        gone += range(len(new), len(old))
        pairs, added = list(zip(old, new)), list(map(_dump, new[len(old) :]))
    else:
        return text[: node.start] + _dump(new) + text[node.end :]
    if gone:
        return _without(text, node, gone[0])
    for member, (one, other) in zip_strict(node.members, pairs):
        if one != other:
            return _one_edit(text, member.value, one, other)
    return _with(text, node, added[0])


def edited(text: str, value: Any) -> str:
    """The text of a valid file, changed to have this value. The items of a list are known by their `name`."""
    while (old := value_of(plain := blanked(text))) != value:
        text = _one_edit(text, _parse(tokens(plain)[::-1]), old, value)
    return text
