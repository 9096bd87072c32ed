"""Quantities as people write them. The parsers raise `ValueError` with a remedy, and never guess."""

from __future__ import annotations

import math
import re
import unicodedata
from decimal import Decimal

_PREFIXES = {
    **{name: 1000**power for power, name in enumerate(("", "k", "m", "g", "t"))},
    **{name: 1000**power for power, name in enumerate(("kilo", "mega", "giga", "tera"), 1)},
    **{name: 1024**power for power, name in enumerate(("ki", "mi", "gi", "ti"), 1)},
    **{name: 1024**power for power, name in enumerate(("kibi", "mebi", "gibi", "tebi"), 1)},
}
_PREFIX = "(?P<prefix>" + "|".join(sorted(_PREFIXES, key=len, reverse=True)) + ")"
_SIZE = re.compile(_PREFIX + "(?:b|bytes?)", re.IGNORECASE)
_RATE = re.compile(_PREFIX + "(?P<what>bits?|bytes?|be|b)(?P<per>ps|(?:/|per)s(?:ec|econd)?)?", re.IGNORECASE)
_TIME = re.compile("(?P<prefix>|m|milli|u|\N{GREEK SMALL LETTER MU}|micro|n|nano)(?:s|secs?|seconds?)")
_FRACTIONS = {"": 0, "m": 3, "milli": 3, "u": 6, "\N{GREEK SMALL LETTER MU}": 6, "micro": 6, "n": 9, "nano": 9}
_QUANTITY = re.compile(r"(?P<number>[-+]?[0-9.,_ ']*[0-9][.]?(?:[eE][-+]?[0-9]{1,3})?)\s*(?P<unit>[^0-9]*)")
_GROUPED = re.compile(r"[-+]?[0-9]{1,3}(?:[_ '][0-9]{3})+(?:[.,][0-9]+)?")
_LARGEST = 10**24


def _split(value: object, example: str) -> tuple[Decimal, str]:
    """The number, which is exact so that `0.2ms` and `200us` are equal, and the unit without its spaces."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a finite number. Write one such as {example}")
    text = unicodedata.normalize("NFKC", str(value)).replace("\N{MINUS SIGN}", "-").strip()
    match = _QUANTITY.fullmatch(text) if isinstance(value, (str, int, float)) and len(text) < 100 else None
    digits = match["number"] if match else ""
    if _GROUPED.fullmatch(digits):
        digits = re.sub("[_ ']", "", digits)
    elif re.fullmatch(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}", digits):
        whole, fraction = digits.replace(",", ""), digits.replace(",", ".")
        raise ValueError(f"the comma in {text!r} can be read two ways. Write {whole} or {fraction}")
    elif re.fullmatch(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?", digits):
        digits = digits.replace(",", "")
    digits = digits.replace(",", ".")
    if not match or not re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", digits):
        raise ValueError(f"{text[:40]!r} is not a number with a unit. Write one such as {example}")
    number = Decimal(digits)
    if number < 0:
        raise ValueError(f"{text!r} is negative. Write a positive number such as {example}")
    if number > _LARGEST:
        raise ValueError(f"{text!r} is too large. Write a number such as {example}")
    return number, "".join(match["unit"].split())


def parse_bytes(value: object) -> int:
    """Read a size. `GB` is 10^9 bytes, `GiB` is 2^30, and a bare number counts bytes."""
    number, unit = _split(value, '"8GB" or "7.5GiB"')
    match = _SIZE.fullmatch(unit or "B")
    if not match:
        raise ValueError(f"{value!r} has no unit of size that is known. Use B, kB, MB, GB, TB, KiB, MiB, GiB or TiB")
    return round(number * _PREFIXES[match["prefix"].lower()])


def parse_bandwidth(value: object) -> float:
    """Read a rate, and return it in bytes for each second."""
    number, unit = _split(value, '"1Gbit/s" or "125MB/s"')
    letter = unit[0].upper().replace("K", "k") if unit[:1].lower() in ("k", "m", "g", "t") else "M"
    choice = f'Write "{number:f}{letter}bit/s" for bits or "{number:f}{letter}B/s" for bytes'
    if not unit:
        raise ValueError(f"{value!r} has no unit. {choice}")
    match = _RATE.fullmatch(unit)
    what = match["what"].lower() if match else ""
    # Only its case tells b from B, so the letter counts only in a unit of mixed case. "mbps" always means bits.
    caseless = (unit.isupper() and unit != "B/S") or (unit.islower() and not unit.endswith("bps"))
    if not match or (what == "b" and (caseless or not match["per"])):
        raise ValueError(f"{value!r} does not say whether it is bits or bytes for each second. {choice}")
    in_bytes = what.startswith("byte") or match["what"] == "B"
    rate = float(number * _PREFIXES[match["prefix"].lower()] / (1 if in_bytes else 8))
    if rate == 0:
        raise ValueError(f'{value!r} would carry nothing. Write a positive rate such as "1Gbit/s"')
    return rate


def parse_seconds(value: object) -> float:
    """Read a duration. Only zero may go without a unit."""
    number, unit = _split(value, '"0.2ms"')
    if not unit and number:
        raise ValueError(f'{value!r} has no unit. Write "{number:f}ms" or "{number:f}s"')
    match = _TIME.fullmatch(unit.lower() or "s")
    if not match:
        raise ValueError(f"{value!r} has no unit of time that is known. Use s, ms, us or ns")
    return float(number.scaleb(-_FRACTIONS[match["prefix"]]))


def format_bytes(count: float) -> str:
    """Write a size in binary units, as in `7.5 GiB`."""
    for prefix in ("Ti", "Gi", "Mi", "Ki"):
        if abs(count) >= _PREFIXES[prefix.lower()]:
            return f"{count / _PREFIXES[prefix.lower()]:.1f} {prefix}B"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    """Write a duration in seconds, or in milliseconds below one."""
    if seconds >= 100:
        return f"{seconds:.0f} s"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def format_bandwidth(bytes_per_s: float) -> str:
    """Write a rate in bits for each second, as in `1 Gbit/s`."""
    bits = float(f"{bytes_per_s * 8:.3g}")
    for prefix in ("T", "G", "M"):
        if bits >= _PREFIXES[prefix.lower()]:
            return f"{bits / _PREFIXES[prefix.lower()]:g} {prefix}bit/s"
    return f"{bits / 1e3:g} kbit/s"
