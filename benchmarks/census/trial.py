"""Trains one model plainly and on two stages, and tells how they compare.

As a program, it takes a cluster as its argument, reads one name a line, and prints one result a line.
"""

import contextlib
import copy
import gc
import json
import os
import sys
import time
import traceback
import warnings
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode

import planner
from benchmarks.census.configs import LEVELS
from benchmarks.census.models import batches, build, every_model
from benchmarks.census.results import MATCH, NOT_PLAINLY, REFUSED, WRONG
from planner.frontend.capturing import Capturer
from planner.frontend.guarded_graph import GuardedGraph
from planner.spec.plan import Plan, PlannedStage, Predicted, SolverResult
from planner.spec.profile import Layer, Profile, Timing

MICROBATCH_SIZE = 2
TOLERANCE, _WIDE_TOLERANCE = 1e-3, 1e-6
_NOISE_FLOOR = 1e-3
"""A gradient that is zero in theory is rounding noise, so each counts as at least this share of the largest."""
_STEP_LENGTH = 0.05


class _WeightsInUse(TorchFunctionMode):
    """Lists the operations that first use a matrix of the model, each by its first parameter, as a cut is named."""

    def __init__(self, model):
        super().__init__()
        self._waiting = {id(parameter): name for name, parameter in model.named_parameters()}
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and result.grad_fn is not None:
            used = {self._waiting.pop(id(each)): each.dim() for each in args if id(each) in self._waiting}
            self.names += [*used][:1] if max(used.values(), default=0) > 1 else []
        return result


def _train(model, steps, rate, *, pipeline=None):
    """Each step's loss and gradients, and how far each weight and buffer has moved after the last."""
    before = copy.deepcopy(model.state_dict())
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=rate), {}
    with pipeline(model, optimizer) if pipeline else torch.enable_grad():
        for step, batch in enumerate(steps, 1):
            optimizer.zero_grad()
            loss = model(**{key: value.clone() for key, value in batch.items()}).loss
            loss.backward()
            seen[f"loss of step {step}"] = {"": loss.detach()}
            seen[f"gradient of step {step}"] = {
                name: parameter.grad.clone().to_dense()
                for name, parameter in model.named_parameters()
                if parameter.grad is not None
            }
            optimizer.step()
    seen["change of"] = {name: value.double() - before[name].double() for name, value in model.state_dict().items()}
    return seen


def worst_difference(expected, actual, weights):
    """The largest error of a tensor relative to its norm, and that tensor. `weights` are for the rounding of a step."""
    worst = (0.0, "")
    for group, tensors in expected.items():
        if unshared := tensors.keys() ^ actual[group].keys():
            return float("inf"), f"{group} {min(unshared)}, which only one run has"
        floor = _NOISE_FLOOR * max(float(tensor.norm()) for tensor in tensors.values())
        for name, tensor in tensors.items():
            rounding = _NOISE_FLOOR * float(weights[name].double().norm()) if group == "change of" else 0
            error = float((actual[group][name] - tensor).norm().nan_to_num(float("inf")))
            worst = max(
                worst, (error and error / max(float(tensor.norm()), floor, rounding), f"{group} {name}".strip())
            )
    return worst


def _plan(anchor, cluster):
    """Two stages, of which the second begins with this parameter. Nothing is measured, and no size is known."""
    sizes = {"parameter_bytes": 0, "saved_bytes_per_sample": 0, "output_bytes_per_sample": 0}
    layers = (Layer(name="first", **sizes), Layer(name="second", anchor=f"{anchor}#1", **sizes))
    timing = Timing(kind="any", microbatch_size=MICROBATCH_SIZE, forward_s=(1e-3, 1e-3), backward_s=(1e-3, 1e-3))
    return Plan(
        microbatch_size=MICROBATCH_SIZE,
        schedule="1f1b",
        stages=[PlannedStage(devices=[each["name"]], layers=[i, i + 1]) for i, each in enumerate(cluster["devices"])],
        predicted=Predicted(step_s=1, memory_bytes={}),
        solver=SolverResult(status="edited", gap=0, seconds=0),
        profile=Profile(name="census", batch_size=2 * MICROBATCH_SIZE, layers=layers, timings=(timing,)),
        cluster=planner.Cluster.load(cluster | {"default_link": {"bandwidth": "1Gbit/s", "latency": "0.1ms"}}),
    )


def _words(error):
    own = isinstance(error, planner.PlannerError)
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if "/transformers/" in each.filename), frames[-1])
    text = str(error) if own else f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
    return " ".join(text.split())[:700]


def _plainly(name, task, level, dtype):
    """A fresh model, its batches, a learning rate, the parameter to cut at, and what plain training gives."""
    model = build(name, task, level)
    steps = [
        {key: value.to(dtype) if value.is_floating_point() else value for key, value in batch.items()}
        for batch in batches(model, task)
    ]
    probe = copy.deepcopy(model.to(dtype))
    with _WeightsInUse(probe) as used:
        loss = getattr(probe(**copy.deepcopy(steps[0])), "loss", None)
    if loss is None:
        raise ValueError("the model returns no loss")
    loss.backward()
    rate = _STEP_LENGTH / float(
        torch.nn.utils.get_total_norm([p.grad for p in probe.parameters() if p.grad is not None])
    )
    expected = _train(copy.deepcopy(model), steps, rate)
    if not all(tensor.isfinite().all() for tensors in expected.values() for tensor in tensors.values()):
        raise ValueError("a loss or a gradient is not finite")
    names = [name for name in used.names if name in expected["gradient of step 1"]]
    return model, steps, rate, names[len(names) // 2], expected


@contextlib.contextmanager
def _noting_captures():
    """Gives two lists: the programs that go to the workers, whole or as pieces, and why any forward was opened."""
    programs, refusals, cut, capture = [], [], GuardedGraph.cut, Capturer.capture

    def noting_cut(guarded, plan):
        programs.append(cut(guarded, plan))
        return programs[-1]

    def noting_capture(*args, **kwargs):
        try:
            return capture(*args, **kwargs)
        except planner.CaptureError as error:
            refusals.append(_words(error))
            if os.environ.get("CENSUS_TRACEBACK"):
                traceback.print_exc()
            raise

    with mock.patch.object(GuardedGraph, "cut", noting_cut), mock.patch.object(Capturer, "capture", noting_capture):
        yield programs, refusals


def _ran_on_two_stages(programs, gradients):
    """Whether each stage trained parameters that the other did not, and the two together most of the model."""
    first, second = (
        gradients.keys() & {key for program in programs for key in program.stages[index].weights.values()}
        for index in range(2)
    )
    sent, total = (sum(gradients[key].numel() for key in keys) for keys in (first | second, gradients))
    return bool(first - second and second - first) and 2 * sent > total


def trial(name, task, cluster, dtype=torch.float32):
    """The fields of a model's result. Without a cluster, it is only trained plainly."""
    failures = []
    for level in LEVELS:
        try:
            model, steps, rate, anchor, expected = _plainly(name, task, level, dtype)
            break
        except Exception as error:
            failures.append(_words(error))
    else:
        return {"outcome": NOT_PLAINLY, "cause": failures[0]}
    if cluster is None:
        return {"outcome": "trains plainly", "level": level}
    plan = _plan(anchor, cluster)
    with warnings.catch_warnings(record=True) as caught, _noting_captures() as (programs, refusals):
        warnings.simplefilter("always", planner.PlannerWarning)
        try:
            actual = _train(
                copy.deepcopy(model), steps, rate, pipeline=lambda *pair: planner.parallelize(*pair, cluster, plan=plan)
            )
        except Exception as error:
            if os.environ.get("CENSUS_TRACEBACK"):
                traceback.print_exc()
            return {"outcome": REFUSED, "cause": _words(error), "level": level, "refusals": refusals}
    notes = [str(warning.message) for warning in caught if warning.category is planner.PlannerWarning]
    error, tensor = worst_difference(expected, actual, model.state_dict())
    result = {"outcome": MATCH, "level": level, "error": error, "notes": notes}
    result |= {"pieces": any(" pieces, " in note for note in notes)}
    result |= {"captures": len(programs), "split": all(program.interface.batch_symbols for program in programs)}
    if not error <= TOLERANCE and dtype == torch.float32:  # Rounding alone would shrink with the precision.
        wide = trial(name, task, cluster, torch.float64)
        if wide["outcome"] == MATCH and wide["error"] <= _WIDE_TOLERANCE:
            return wide | {"error in float32": error}
    if not error <= TOLERANCE:
        return result | {"outcome": WRONG, "cause": f"The {tensor} differs by {error:.1e} of its norm."}
    if not _ran_on_two_stages(programs, expected["gradient of step 1"]):
        return result | {"outcome": REFUSED, "cause": next(iter(refusals), "No cut was found in its second half.")}
    return result | ({"around": refusals[0]} if refusals else {})


def main():
    results, tasks = os.fdopen(os.dup(1), "w"), every_model()
    os.dup2(2, 1)  # Some models print.
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    gc.disable()  # One collection after each trial is enough.
    for name in map(str.strip, sys.stdin):
        started_s = time.process_time()
        result = trial(name, tasks[name], json.loads(sys.argv[1]))
        gc.collect()
        gc.freeze()  # Each model leaves a module behind, which every later collection would walk.
        print(json.dumps(result | {"cpu_s": round(time.process_time() - started_s, 2)}), file=results, flush=True)


if __name__ == "__main__":
    main()
