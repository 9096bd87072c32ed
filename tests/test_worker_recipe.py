"""`planner up` and the manual's worker-only install ask for the versions that the package does."""

import re
import shlex

from planner.hosts import software
from tests.support.workers import ROOT

NOT_IN_THE_RECIPE = ("ortools", "safetensors", "torch")


def test_the_recipe_is_in_step_with_the_package():
    listed = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)
    needed = {entry for entry in re.findall(r'"(.+)"', listed[1]) if not entry.startswith(NOT_IN_THE_RECIPE)}
    [recipe] = re.findall(r"pip install (.*grpcio.*)", (ROOT / "docs/machines.md").read_text().replace("\\\n", ""))
    assert set(shlex.split(recipe)) == {entry.partition(";")[0] for entry in needed}
    assert set(software.REQUIREMENTS) == needed
