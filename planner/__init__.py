"""Train one PyTorch model across unlike devices.

Names are imported when first used, so that `import planner` loads neither torch nor OR-Tools.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from planner.errors import CaptureError, ConfigError, InfeasibleError, PlannerError, PlannerWarning, WorkerError

if TYPE_CHECKING:
    from planner.cost.simulate import simulate
    from planner.frontend.api import profile
    from planner.frontend.pipeline import Pipeline, parallelize
    from planner.solve.search import solve
    from planner.spec.cluster import Cluster
    from planner.spec.plan import Plan
    from planner.spec.profile import Profile

__all__ = [
    "CaptureError",
    "Cluster",
    "ConfigError",
    "InfeasibleError",
    "Pipeline",
    "Plan",
    "PlannerError",
    "PlannerWarning",
    "Profile",
    "WorkerError",
    "parallelize",
    "profile",
    "simulate",
    "solve",
]

TOO_OLD_TO_DRIVE = sys.version_info < (3, 10) and (
    f"Python {sys.version.split()[0]} can only run `planner worker`. All else needs Python 3.10 or later: run it on "
    "another machine, and join this one from there with `planner up`."
)

_HOMES = {
    "Cluster": "planner.spec.cluster",
    "Pipeline": "planner.frontend.pipeline",
    "Plan": "planner.spec.plan",
    "Profile": "planner.spec.profile",
    "parallelize": "planner.frontend.pipeline",
    "profile": "planner.frontend.api",
    "simulate": "planner.cost.simulate",
    "solve": "planner.solve.search",
}


class _Package(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'planner' has no attribute {name!r}")
        if TOO_OLD_TO_DRIVE:
            raise ConfigError(TOO_OLD_TO_DRIVE)
        if _HOMES[name] not in sys.modules:
            from planner.program.collector import few_collections

            with few_collections():
                importlib.import_module(_HOMES[name])
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the sub-package `solve` would put it in the place of the function.
        if not (name in _HOMES and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


sys.modules[__name__].__class__ = _Package
