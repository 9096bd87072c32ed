"""Finds the weights that a snapshot need not hold, and gives each a source."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch

from planner.capture.memory import size_bytes
from planner.driver.checkpoint import Checkpoint, write_frozen
from planner.driver.sources import WeightSource, mapped_sources
from planner.frontend.job import JobState
from planner.frontend.tensors.host_backed import on_host
from planner.frontend.tensors.weights import SMALL_WEIGHT_BYTES
from planner.protocol.job_messages import WeightParts


def frozen_sources(
    job: JobState, tensors: Mapping[str, torch.Tensor], outlines: Mapping[str, WeightParts], *, durable: bool
) -> dict[str, WeightSource]:
    """The sources of the large weights that nothing trains. One that is in no file yet is written, this once."""
    sources = job.driver.sources
    frozen = [
        key
        for key, tensor in tensors.items()
        if size_bytes([tensor]) >= SMALL_WEIGHT_BYTES
        and not (tensor.requires_grad or key in sources.changing or outlines[key]["grad"] is not None)
    ]
    # The script may write to those that are still on the driver, and leave no trace.
    here = {key: on_host(tensors[key]) for key in frozen if not job.weights.key_of(tensors[key])}
    valid = sources.valid()
    known = {key: valid[key] for key in frozen if key in valid and (key not in here or _holds(valid[key], here[key]))}
    new = mapped_sources({key: tensor for key, tensor in here.items() if key not in known})
    if rest := [key for key in frozen if key not in known and key not in new]:
        fetched = job.driver.stream([key for key in rest if key not in here], ["weight"])
        weights = itertools.chain(((k, here[k]) for k in rest if k in here), ((k, e["weight"]) for k, e in fetched))
        new |= write_frozen(sources.folder, {key: outlines[key]["weight"] for key in rest}, weights, durable=durable)
    sources.keep(known)
    sources.add(new)
    return known | new


def already_loaded(job: JobState | None, tensors: Mapping[str, torch.Tensor], checkpoint: Checkpoint) -> set[str]:
    """The large frozen weights that have a checkpoint's values. Writing those would take their memory off their files.

    It raises if the checkpoint only names another weight, whose file has changed.
    """
    valid, same = job.driver.sources.valid() if job else {}, set()
    for key, tensor in tensors.items():
        named, remote = checkpoint.sources.get(key), bool(job and job.weights.key_of(tensor))
        if not tensor.requires_grad and size_bytes([tensor]) >= SMALL_WEIGHT_BYTES and (key in valid or not remote):
            now = valid[key] if remote else WeightSource.of(tensor, "", 0)
            wanted = named or WeightSource.of(checkpoint.entry(key)["weight"], "", 0)
            without_gradients = tensor.grad is None and checkpoint.held(key)["grad"] is None
            same |= {key} if without_gradients and now.has_values_of(wanted) else set()
        if named and key not in same:
            named.read(key, checkpoint.folder)
    return same


def _holds(source: WeightSource, tensor: torch.Tensor) -> bool:
    return source.has_values_of(WeightSource.of(tensor, "", 0))
