"""The `planner up` command that gives a worker a package which it lacks."""

from __future__ import annotations

import re
import shlex
from importlib import metadata
from pathlib import Path

from planner.program.operators import IMPORT_REMEDY
from planner.spec.cluster import Cluster

_BY_HAND = re.compile(re.escape(IMPORT_REMEDY).replace(re.escape("{}"), r"(\w+)"))


def up_command(cluster: Cluster, *flags: str) -> str:
    """The command that sets all hosts of a cluster up again, from the working folder."""
    usual = cluster.file in (None, Path("cluster.json").absolute())
    return shlex.join(["planner", "up", *(() if usual else ("--cluster", str(cluster.file))), *flags])


def with_remedy(words: str, cluster: Cluster, device: str) -> str:
    """A worker's words. If `planner up` has started it, they advise that command, and not a flag of the worker's."""

    def advice(match: re.Match[str]) -> str:
        if distributions := metadata.packages_distributions().get(package := match[1]):
            return f"Run `{up_command(cluster, '--with', distributions[0])}`."
        command = up_command(cluster, "--with", f"{package} @ URL")
        return f"Make {package} a package that the hosts' pip can fetch from a URL, and run `{command}`."

    return _BY_HAND.sub(advice, words) if cluster.device(device).ssh else words
