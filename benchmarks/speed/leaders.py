"""The rivals that are known to be near the best in each row, so that a race need not find and tune them again."""

import json
from pathlib import Path

from planner.spec.files import write_text

FILE = Path(__file__).parents[2] / "build" / "race-leaders.json"
"""Every race leaves its leaders here, as it has tuned them on this machine."""
KNOWN = {
    "gpt on equal": ["1F1B", "Zero-bubble V"],
    "gpt on uneven": ["One device", "1F1B"],
    "gpt on four": ["1F1B", "Zero-bubble V"],
    "lm on equal": ["Zero-bubble V", "Interleaved", "DualPipeV"],
    "lm on uneven": ["1F1B", "DualPipeV"],
    "lm on four": ["Zero-bubble V", "DualPipeV"],
    "lora on equal": ["1F1B", "Zero-bubble V"],
    "mixed on equal": ["FSDP2", "1F1B", "Interleaved"],
}
"""Those of earlier full races, for a row that the file lacks. They still have to be tuned."""


def _stored():
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def _tuples(value):
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def load(row):
    """The quickest way to run on one device, and the leaders by name; or None for a row that has not been raced."""
    found = _stored().get(row)
    return found and (_tuples(found["alone"]), {name: _tuples(each) for name, each in found["leaders"].items()})


def save(row, alone, leaders):
    FILE.parent.mkdir(exist_ok=True)
    write_text(FILE, json.dumps(_stored() | {row: {"alone": alone, "leaders": leaders}}))
