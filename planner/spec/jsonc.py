"""JSON as people save it: in any Unicode encoding, with comments and trailing commas, and with places for errors."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Tuple, Union

from planner.errors import ConfigError
from planner.spec.units import format_bytes

MAX_DEPTH = 32

Place = Tuple[Union[str, int], ...]
"""The keys and indices that lead to a value."""

_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
_FILLER = re.compile(
    _STRING + r"|((?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|[\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\ufeff\x1a])"
)
_TRAILING_COMMA = re.compile(_STRING + r"|(,)(?=\s*[\]}])")
_BRACKET = re.compile(_STRING + r"|([\[{])|([\]}])")
_TOKEN = re.compile(_STRING + r'|[\[\]{},:]|[^\s\[\]{},:"]+')

_REMEDIES = {
    "Expecting ',' delimiter": "a comma or a closing bracket is missing before this place. Add it",
    "Expecting ':' delimiter": "a colon is missing after the key. Add it",
    "Expecting property name": 'a key should be here. Put it in straight double quotes, as in "name"',
    "Expecting value": 'a value should be here. Put text and numbers with units in straight double quotes ("8GB")',
    "Invalid control character": "a quote is not closed on this line. Close it",
    "Unterminated string": "a quote is not closed on this line. Close it",
    "Invalid \\": "a backslash begins an escape in JSON. Write / or \\\\ in a path",
    "Extra data": "more follows the closing brace. Remove it, or put one pair of braces around the whole file",
}


class _RepeatedKeyError(Exception):
    pass


@dataclass(frozen=True)
class JsonFile:
    """The text of a file. Comments are blanked out, so that all else keeps its line and column."""

    path: Path
    text: str

    @classmethod
    def read(cls, path: Path, max_bytes: int) -> JsonFile:
        """Read and decode a file. Raise `ConfigError` if it is missing, too large or not text."""
        try:
            with path.open("rb") as file:
                too_large = path.stat().st_size > max_bytes
                raw = b"" if too_large else file.read(max_bytes + 1)
        except FileNotFoundError:
            raise ConfigError(f"{path} does not exist. Check the name; the working folder is {Path.cwd()}.") from None
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}. Give the path of a JSON file.") from None
        if too_large or len(raw) > max_bytes:
            raise ConfigError(
                f"{path} is over the limit of {format_bytes(max_bytes)}. Check that it is the right file."
            )
        try:
            text = raw.decode(json.detect_encoding(raw))
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            raise ConfigError(f"{path}, line {line}: this is not Unicode text. Save the file as UTF-8.") from None
        return cls(path, blanked(re.sub(r"\r+\n?", "\n", text)))

    def parse(self) -> Any:
        """Return the file's value. Raise `ConfigError` with the place and a remedy if it is not JSON."""
        if not self.text.strip():
            raise ConfigError(f"{self.path} is empty. Write a JSON object in it.")
        self._check_depth()
        try:
            return value_of(self.text)
        except json.JSONDecodeError as error:
            remedy = next((text for start, text in _REMEDIES.items() if error.msg.startswith(start)), error.msg)
            if not self.text[error.pos :].strip():
                remedy = "the file ends too soon. Close its brackets, or copy it again"
            line = self.text.split("\n", error.lineno)[error.lineno - 1]
            near = "".join(filter(str.isprintable, line[max(0, error.colno - 40) : error.colno + 40])).strip()
            where = f"{self.path}, line {error.lineno}, column {error.colno}"
            raise ConfigError(f"{where}: {remedy}.\n    {near}".rstrip()) from None
        except _RepeatedKeyError:
            raise ConfigError(self._describe_repeated_key()) from None
        except ValueError:
            raise ConfigError(f"{self.path} holds a number with thousands of digits. Shorten it.") from None

    def line_of(self, place: Place) -> int:
        """The line of the value at `place`, or of the nearest value that would hold it."""
        best = 0
        for found, offset in self._places():
            if found == place[: len(found)]:
                best = offset
                if found == place:
                    break
        return self._line_at(best)

    def _line_at(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def _check_depth(self) -> None:
        depth = 0
        for match in _BRACKET.finditer(self.text):
            depth += bool(match[1]) - bool(match[2])
            if depth > MAX_DEPTH:
                raise ConfigError(
                    f"{self.path}, line {self._line_at(match.start())}: brackets are nested deeper than the limit "
                    f"of {MAX_DEPTH}. Check that it is the right file."
                )

    def _places(self) -> Iterator[tuple[Place, int]]:
        """Each key and each item of a list, with its offset."""
        place: list[str | int] = []
        previous = ""
        for match in _TOKEN.finditer(self.text):
            token = match[0]
            if token in ("]", "}"):
                del place[-1:]
            elif not previous:
                yield (), match.start()
            elif place and previous in ("[", "{", ","):
                place[-1] = place[-1] + 1 if isinstance(place[-1], int) else json.loads(token)
                yield tuple(place), match.start()
            if token in ("[", "{"):
                place.append(-1 if token == "[" else "")
            previous = token

    def _describe_repeated_key(self) -> str:
        first: dict[Place, int] = {}
        for place, offset in self._places():
            if first.setdefault(place, offset) != offset:
                break
        return (
            f"{self.path}, line {self._line_at(offset)}: the key {place[-1]!r} is given twice, first on line "
            f"{self._line_at(first[place])}. Remove one."
        )


def blanked(text: str) -> str:
    """A text of the same length, with spaces for its comments."""
    return _FILLER.sub(_blank, text.replace("\r", "\n"))


def value_of(text: str) -> Any:
    """The value of a text without comments."""
    return json.loads(_TRAILING_COMMA.sub(_blank, text), object_pairs_hook=_unique)


def tokens(text: str) -> list[tuple[str, int, int]]:
    """Each token of a text without comments, with its start and its end."""
    return [(match[0], *match.span()) for match in _TOKEN.finditer(text)]


def _blank(match: re.Match[str]) -> str:
    return re.sub("[^\n]", " ", match[0]) if match[1] else match[0]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise _RepeatedKeyError
    return result
