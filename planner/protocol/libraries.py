"""The packages besides torch whose code a job may run on a worker, and their versions."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Iterable
from importlib import metadata

from planner.protocol.link_messages import WorkerInfo


@functools.lru_cache(maxsize=None)
def version_of(package: str) -> str:
    """The version of the distribution that is named like a package, or "" if there is none."""
    try:
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return ""


def installed(modules: Iterable[str]) -> dict[str, str]:
    """The version of each of these modules' packages that this process could import."""
    importlib.invalidate_caches()
    packages = {module.partition(".")[0] for module in modules}
    return {name: version_of(name) for name in sorted(packages) if importlib.util.find_spec(name)}


def version_on(worker: WorkerInfo, package: str) -> str | None:
    """A worker's version of a package, or None if its jobs cannot import that."""
    return version_of(package) if worker.allowed_imports is None else worker.libraries.get(package)


def unlike_versions(worker: WorkerInfo) -> list[str]:
    """The packages of which a worker and this process have different versions."""
    return [name for name, version in worker.libraries.items() if version_of(name) not in ("", version)]


def uses_unlike_version(worker: WorkerInfo) -> bool:
    """Whether this process has imported one of those."""
    return not sys.modules.keys().isdisjoint(unlike_versions(worker))
