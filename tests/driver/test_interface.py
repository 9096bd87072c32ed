"""What import-linter cannot see: which attributes the layers above the driver use."""

import ast
from pathlib import Path

import planner

INSIDE_THE_DRIVER = {
    "calls",
    "journal",
    "recorder",
    "session",
    "updating",
    "ask",
    "attempt",
    "log_and_run",
    "flush_edits",
}


def attributes(*packages):
    """Each use of an attribute: the last name of its owner, its own name, and its place."""
    for path in (path for package in packages for path in (Path(planner.__file__).parent / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                owner = getattr(node.value, "attr", getattr(node.value, "id", ""))
                yield owner.lstrip("_"), node.attr, f"{path.name}:{node.lineno}"


def test_nothing_above_the_driver_reaches_into_its_parts():
    used = [(name, place) for owner, name, place in attributes("frontend", "launch", "runtime") if owner == "driver"]
    assert {"submit", "backward", "step", "barrier"} <= {name for name, _ in used}
    assert [(name, place) for name, place in used if name in INSIDE_THE_DRIVER or name.startswith("_")] == []


def test_launch_uses_only_the_frontends_public_names():
    used = [(name, place) for owner, name, place in attributes("launch") if owner in ("pipe", "job", "weights")]
    assert used and [(name, place) for name, place in used if name.startswith("_")] == []
