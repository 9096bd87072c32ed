"""The three ways to a profile: read it, measure it or estimate it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from planner.cli.output import ProgressBars
from planner.errors import ConfigError
from planner.spec.catalogue import Figures
from planner.spec.cluster import Cluster
from planner.spec.figures import figures_by_kind
from planner.spec.options import Options
from planner.spec.profile import Profile


def is_script(path: Path) -> bool:
    """Whether a path names a `model.py` rather than a profile."""
    return path.suffix.lower() == ".py"


def obtain(
    source: Path,
    cluster: Cluster,
    *,
    estimate: bool = False,
    figures: Path | None = None,
    refresh: bool = False,
    options: dict[str, Any] | None = None,
) -> tuple[Profile, Cluster]:
    """Get a profile, and the cluster with any links that an estimate filled in. Only a `model.py` imports torch.

    `options` are the solver's, some of which say what is to be measured.
    """
    asked = Options.of(**options or {})
    if figures and not estimate:
        raise ConfigError("--figures gives the figures for an estimate. Add --estimate, or leave it out.")
    if not is_script(source):
        if estimate or refresh:
            flag = "--estimate" if estimate else "--refresh"
            raise ConfigError(f"{flag} needs the model itself. Give the model.py in place of {source}.")
        return Profile.load(source), cluster
    if estimate:
        return _estimated(source, cluster, asked, figures_by_kind(cluster, figures))
    levers = asked.model_dump(include={"chunk_loss", "split", "offload"})
    return measured(source, cluster, refresh, asked.microbatch_size, **levers), cluster


def measured(
    path: Path,
    cluster: Cluster,
    refresh: bool,
    microbatch_size: int | None,
    *,
    calls_per_step: int | None = None,
    **levers: Any,
) -> Profile:
    """Profile a `model.py` on the cluster."""
    from planner.frontend.api import profile
    from planner.frontend.scripts.script import load_script, user_errors

    script = load_script(path)
    model = script.build_model()
    optimizer = script.build_optimizer(model)
    args, kwargs, _ = script.split(script.example_batch())
    with ProgressBars() as progress, user_errors(script.path, always=False):
        return profile(
            model,
            args,
            kwargs,
            cluster,
            optimizer=optimizer,
            name=script.name,
            refresh=refresh,
            microbatch_size=microbatch_size,
            progress=progress,
            calls_per_step=calls_per_step,
            **levers,
        )


def _estimated(path: Path, cluster: Cluster, options: Options, figures: dict[str, Figures]) -> tuple[Profile, Cluster]:
    with ProgressBars() as progress:
        progress("Building the model", 0, 0)
        import torch

        from planner.frontend.api import target_to_estimate
        from planner.frontend.scripts.script import load_script, user_errors
        from planner.profiling.estimate import estimate_forms

        script = load_script(path)
        try:
            # With no weights in memory, a model for machines not yet bought can be planned on a laptop.
            with torch.device("meta"):
                model = script.build_model()
        except ConfigError:
            model = script.build_model()
        args, kwargs, _ = script.split(script.example_batch())
        progress("Capturing the model", 0, 0)
        with user_errors(script.path, always=False):
            target = target_to_estimate(model, args, kwargs, script.build_optimizer(model))
        progress("Counting its work", 0, 0)
        dtype = max(model.parameters(), key=torch.Tensor.numel).dtype
        profile, cluster = estimate_forms(target, cluster, dtype, options, figures)
    return profile.model_copy(update={"name": script.name}), cluster
