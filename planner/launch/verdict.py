"""Compares the traces of a plain and of a pipelined run."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from planner.launch.arithmetic import HALF, TOLERANCES
from planner.launch.recording import FACTS, INITIAL, step_file
from planner.program.compare import ROUNDING_FACTOR, first_difference, tolerance_of
from planner.program.files import TensorFiles

Tensors = dict[str, torch.Tensor]

_KINDS = (INITIAL, "input", "output", "gradient", "buffer")
"""The kinds of tensor, in the order in which a fault spreads."""
_UNREPEATABLE = "The script itself does not repeat: give its data and its model a fixed seed."
_SLIGHT = 5
"""A difference of up to so many tolerances may still be rounding."""
_REPORT = "If the script has none, this is a fault of planner: please report it."
_CAUSES = {
    "microbatch_size": "The likely cause is --microbatch-size, under which BatchNorm sees micro-batches. Leave it out.",
    "compress": "The likely cause is --compress, which rounds what crosses slow links. Leave it out.",
    "input": "The likely cause is another model's output, or data that the script does not draw from a fixed seed.",
    "output": "The weights and inputs agree, so the likely cause is something else that the forward reads and that "
    f"differs between runs, such as a clock or a file. {_REPORT}",
    "gradient": "The outputs agree, so the likely cause lies in the loss or the backward: labels or noise without a "
    f"fixed seed, or an edit of the gradients that differs between runs. {_REPORT}",
    "update": "The gradients agree, so the likely cause is the optimizer: a rate that follows a clock, random draws, "
    f"or under step_on='workers' a step that couples parameters. {_REPORT}",
}


class Verdict(NamedTuple):
    """Whether two runs agree, and that in words."""

    same: bool
    text: str
    may_be_rounding: bool = False
    """Whether a widened run could show that the difference is only that of half precision."""


def compare_runs(plain: Path, pipelined: Path, widened: Path | None = None) -> Verdict:
    """Compare two whole traces, step by step and tensor by tensor. `widened` is a plain run in float32."""
    facts = [json.loads((folder / FACTS).read_text()) for folder in (plain, pipelined)]
    arithmetic = max((name for each in facts for name in each["arithmetic"]), key=[*TOLERANCES].index)
    unsure = arithmetic in HALF and widened is None
    wide_before = _read(widened, 0) if widened else {}
    tolerance, eps = TOLERANCES[arithmetic], torch.finfo(getattr(torch, arithmetic, torch.float16)).eps
    before = _read(plain, 0), _read(pipelined, 0)
    if difference := _difference(*before, tolerance):
        return Verdict(False, f"The runs differ before the first step: {difference}. {_UNREPEATABLE}")
    order, trained, frozen = facts[1]["steps"], facts[1]["trained"], facts[1]["frozen"]
    if order != facts[0]["steps"]:
        return Verdict(False, f"The runs take other steps. {_UNREPEATABLE}")
    count, learned, learning, noisy = 0, set[str](), set[str](), dict[str, torch.Tensor]()
    drift: dict[torch.Size, torch.Tensor] = {}
    for step, model in enumerate(order, 1):
        expected, actual = runs = _read(plain, step), _read(pipelined, step)
        wide = _read(widened, step) if widened and step_file(widened, step).exists() else {}
        where = f"The runs differ in step {order[:step].count(model)}{model}"
        for kind in _KINDS:
            wanted, got = ({name: t for name, t in run.items() if name.startswith(kind)} for run in runs)
            if kind == "output":  # The pipeline brings only some back.
                wanted = {name: tensor for name, tensor in wanted.items() if name in got}
            if kind == "buffer":
                got = _without_drift(wanted, got, drift)
            if difference := _difference(wanted, got, tolerance, wide):
                # One model's input may be another's output.
                own = kind == INITIAL or (kind == "input" and len(trained + frozen) == 1)
                slight = not widened and _difference(wanted, got, _SLIGHT * tolerance) is None
                cause = (
                    _UNREPEATABLE if own else _likely_cause(kind, facts[1], arithmetic, slight=slight, first=step == 1)
                )
                within_reach = unsure and not own and _difference(wanted, got, tolerance_of(torch.bfloat16)) is None
                return Verdict(False, f"{where}: {difference}. {cause}", within_reach)
            count += len(wanted) * (kind != INITIAL)
        for old, new in zip((*before, wide_before), (*runs, wide), strict=True):
            old |= {name.removeprefix(INITIAL): tensor for name, tensor in new.items() if name.startswith(INITIAL)}
        for name in (name.removeprefix("gradient of ") for name in expected if name.startswith("gradient of ")):
            gradient = expected[f"gradient of {name}"]
            if gradient.isfinite().all() and gradient.any() and "outside the model" not in name:
                learned.add(name)
            # Adam makes a whole step of a gradient that is mere rounding, so those elements are left out.
            error = (actual[f"gradient of {name}"] - gradient).abs()
            noisy[name] = (error > eps**0.5 * gradient.abs()) | noisy.get(name, False)
        for name in (name.removeprefix("weight ") for name in expected if name.startswith("weight ")):
            if difference := _update_difference(
                name, (*before, wide_before), (*runs, wide), noisy.get(name), tolerance
            ):
                return Verdict(False, f"{where}: {difference}. {_CAUSES['update']}", unsure)
            if name in noisy and noisy[name].dim() == 1:
                gap = (actual[f"weight {name}"] - expected[f"weight {name}"]).abs() * noisy[name]
                drift[gap.shape] = torch.maximum(gap, drift.get(gap.shape, gap))
            count += 1
            learning |= {model} if name in learned else set()
        for old, new in zip((*before, wide_before), (*runs, wide), strict=True):
            old |= {name: tensor for name, tensor in new.items() if name.startswith("weight ")}
    if learning != set(order):
        which = trained[0] if len(trained) == 1 else f"one of {' and '.join(trained)}"
        return Verdict(
            False, f"Nothing was verified: every gradient of {which} is zero or not finite. Mend the script."
        )
    does = "trains on {} as it does" if len(trained) == 1 else "train on {} as they do"
    beside = f", beside {' and '.join(frozen)}," if frozen else ""
    further = f", or {ROUNDING_FACTOR} times the plain run's own rounding" * bool(widened)
    return Verdict(
        True,
        f"Verified: {' and '.join(trained)}{beside} {does.format(', '.join(facts[1]['devices']))} plainly. {count} "
        f"tensors of {len(order)} step{'s' * (len(order) > 1)} agree, up to rounding in "
        f"{arithmetic} ({tolerance * 100:g}% of each norm{further}).",
    )


def _without_drift(expected: Tensors, actual: Tensors, drift: dict[torch.Size, torch.Tensor]) -> Tensors:
    """The buffers, less what the `drift` of the biases of each shape explains.

    A bias before a BatchNorm has a gradient of mere rounding. Adam moves it by chance, and the running mean follows.
    """
    means = (name for name, t in actual.items() if name.endswith("running_mean") and t.shape in drift)
    gaps = {name: actual[name] - expected[name] for name in means if name in expected}
    return actual | {
        name: actual[name] - gap.clamp(-drift[gap.shape], drift[gap.shape]).to(gap) for name, gap in gaps.items()
    }


def _likely_cause(kind: str, facts: dict[str, Any], arithmetic: str, *, slight: bool, first: bool) -> str:
    """Words for what may have made the first difference, which is in a tensor of this kind."""
    if facts["chosen"]:
        return _CAUSES[facts["chosen"][0]]
    if slight and (not first or arithmetic != "float32"):
        grown = "" if first else ", which the earlier steps have amplified"
        remedy = "Verify fewer steps, or at a lower rate" if arithmetic == "float32" else "Verify in full float32"
        return f"The likely cause is rounding in {arithmetic}{grown}. {remedy}."
    return _CAUSES.get(kind, _CAUSES["output"])


def _read(folder: Path, step: int) -> Tensors:
    files = TensorFiles([step_file(folder, step)])
    return {name: files[name] for name in files.shapes}


def _difference(expected: Tensors, actual: Tensors, tolerance: float, widened: Tensors | None = None) -> str | None:
    if extra := actual.keys() - expected.keys():
        return f"only the pipeline has {min(extra)}"
    return first_difference(expected, actual, tolerance, widened)


def _update_difference(
    name: str,
    before: tuple[Tensors, ...],
    after: tuple[Tensors, ...],
    noisy: torch.Tensor | None,
    tolerance: float,
) -> str | None:
    """Compare what a step did to a weight. Beside the weight itself, a wrong step would be too small to see.

    The runs are the plain, the pipelined and the widened one, which may be empty.
    """
    key, label = f"weight {name}", f"the update of {name}"
    if key not in after[1]:
        return f"{key} is missing"
    if any(key not in run for run in before[:2]):  # It was frozen until now.
        return None
    wide = torch.promote_types(after[0][key].dtype, torch.float32)
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if key in old and key in new]
    wanted, got, *widened = (new[key].to(wide) - old[key].to(wide) for old, new in pairs)
    excused = (got - wanted).abs() <= 2 * torch.finfo(after[0][key].dtype).eps * after[0][key].abs()
    got = torch.where(excused if noisy is None else excused | noisy, wanted, got)
    return first_difference({label: wanted}, {label: got}, tolerance, dict(zip([label], widened, strict=False)))
