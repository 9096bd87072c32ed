"""Runs `torch.export` on a call, and refuses what it would drop in silence."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from planner import patches
from planner.capture import reentrant, tree
from planner.capture.call import ModuleCall, unlisted_tensors, untouched
from planner.capture.derived import copied_to_buffers, derived_weights
from planner.capture.floats import FloatArguments, counts_as_floats
from planner.capture.functions.intercept import CallByName, Interceptor
from planner.capture.functions.outputs import SignatureInference
from planner.capture.handovers import HandoverLog
from planner.capture.instructions import UnwatchedOperators, noting_instructions
from planner.capture.integers import conversions, symbolic_numbers
from planner.capture.observer import Exported, Observer, TangledImage, image_dims, refuse_seeding
from planner.capture.outside import watching_calls
from planner.capture.plain_answers import plain_answers
from planner.capture.quantized import QuantizedParts
from planner.capture.repeats import RepeatedOperators, is_link, shared_symbols
from planner.capture.scripts import run_script
from planner.capture.source import lines_on_nodes, user_line
from planner.capture.sparse import SparseOperators
from planner.capture.state import StateSnapshot
from planner.errors import CaptureError, PlannerError
from planner.program import torch_internals


def _idle_conversion(
    _plain: Any, module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], *_: Any, **__: Any
) -> nn.Module:
    """Stands in for `module.to(...)` and its kin, which export cannot run even where they change nothing."""
    for tensor in (*module.parameters(), *module.buffers()):
        if ((converted := convert(tensor)).dtype, converted.device) != (tensor.dtype, tensor.device):
            raise CaptureError(
                f"The code at {user_line(traceback.extract_stack())} converts a module's weights in the forward, which "
                "a worker cannot do. Convert that module, or call the model once, before `parallelize`."
            )
    return module


def _length(plain: Callable[[Any], int], value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else plain(value)


def _stand_ins(*, symbolic_len: bool) -> Iterator[contextlib.AbstractContextManager[Any]]:
    """The patches that replace, while the forward is traced, what export would get wrong or stop at."""
    yield counts_as_floats()
    yield plain_answers()
    yield torch_internals.unbatched_vmap()
    yield torch_internals.intercepted_scripts(run_script)
    reason = "Export cannot run a module's conversion, even one that changes nothing."
    yield patches.wrap(nn.Module, torch_internals.MODULE_CONVERSION, _idle_conversion, "thread", reason)
    for owner in (torch, torch.random):
        yield patches.wrap(owner, "manual_seed", refuse_seeding, "thread", "Export would drop the seeding.")
    if symbolic_len:
        yield patches.wrap(builtins, "len", _length, "thread", "An int would fix the batch size for good.")


class _TensorsOnly(nn.Module):
    """Shows export a call as one of tensors alone, since it cannot return caches and other objects."""

    def __init__(
        self,
        call: ModuleCall,
        answers: Sequence[bool],
        exported: Exported,
        symbolic_len: bool,
        by_name: Collection[type],
        state: StateSnapshot,
        repeats: RepeatedOperators | None,
    ) -> None:
        super().__init__()
        self.model, self.inner = call.model, QuantizedParts(call.model, unlisted_tensors(call.model))
        derived = derived_weights(call.model) if call.derived_value else {}
        exported.inner = self.inner.keys

        def run(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
            exported.branches.clear()
            exported.functions.clear()
            functions = Interceptor(exported.functions, by_name, SignatureInference(tensors, call.tensors))
            log = HandoverLog(exported.handovers, call.model, tensors)

            def apply(cls: Any, args: tuple[Any, ...], plain: Callable[[], Any]) -> Any:
                if cls is not CheckpointFunction:
                    return functions(cls, args, plain)
                exported.recomputes = True
                exported.draws_anew |= not args[1]
                return reentrant.inline(call.model, args[0], *args[2:])

            with (
                self.inner.attached(),
                repeats.reused() if repeats else contextlib.nullcontext(),
                torch_internals.intercepted_functions(apply),
                Observer(answers, exported, functions, tensors) as observer,
                FloatArguments(functions) as floats,
                SparseOperators(),
                patches.together(_stand_ins(symbolic_len=symbolic_len)),
                copied_to_buffers(derived, self.inner.stand_in),
                UnwatchedOperators(),
                watching_calls(),
                noting_instructions(exported.instructions, log, spares_known=True),  # They may set themselves up here.
            ):
                leaves, exported.output_shape = tree.flatten(call.run(tensors, state), numbers=True)
            _refuse_custom_backward(leaves)
            exported.floats = list(floats.tensors)
            return (*leaves, *observer.tested, *floats.tensors.values())

        self.run = run

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return self.run(tensors)


def _refuse_custom_backward(outputs: Sequence[Any]) -> None:
    waiting = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
    seen: set[Any] = {None}
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]  # type: ignore[union-attr]
        function = torch_internals.custom_function(node)
        if function is None or is_link(function) or function.__name__.startswith("GeneratedBackwardFor"):
            continue  # The last is a custom operator's.
        code = inspect.unwrap(function.backward).__code__
        raise CaptureError(
            f"The custom backward of {function.__qualname__} ({code.co_filename}:{code.co_firstlineno}) cannot run on "
            f"a worker. Write `{function.__name__}.apply(...)` where it is called, with its arguments by position."
        )


def refuse_unknown_torch() -> None:
    """Raise if this torch lacks a private interface that a check rests on."""
    if gone := torch_internals.missing():
        raise CaptureError(
            f"torch {torch.__version__} lacks or has changed {', '.join(gone)}, without which planner cannot tell that "
            "a model would train as it does in plain PyTorch. Upgrade planner, or install a torch that it supports."
        )


def refuse_hooks(model: nn.Module) -> None:
    """Raise if anything hooks into the backward pass, since export would drop it, or if a parameter is lazy."""
    if torch_internals.has_global_backward_hooks():
        raise CaptureError("A backward hook is registered for all modules, and cannot run on a worker. Remove it.")
    for name, module in model.named_modules():
        if name and torch_internals.has_backward_hooks(module):
            raise CaptureError(f"Module {name} has a backward hook, which cannot run on a worker. Remove it.")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise CaptureError(f"Parameter {name} is lazy and has no shape yet. Call the model before `parallelize`.")
        if torch_internals.has_gradient_hooks(parameter):
            raise CaptureError(
                f"Parameter {name} has a gradient hook, which cannot run on a worker. Remove it, and change "
                "`parameter.grad` after `backward()` instead."
            )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence export, which reports on its own internals, and prints the partial graph when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


class ExportFailed(CaptureError):
    """`torch.export` raised, after the answers in `branches`."""

    def __init__(self, error: Exception, branches: list[tuple[bool, str]]) -> None:
        line = user_line(traceback.extract_tb(error.__traceback__))
        reason = (str(error).strip().splitlines() or [""])[0][:300]
        if "DataDependent" in type(error).__name__ or "numpy" in reason:
            cause = "Python code reads a tensor's value, which is only known on a worker"
            remedy = "Keep it a tensor (`torch.where` can choose between two), or pass it as a plain argument. "
            remedy += "Tensors selected by a mask must all use one mask variable."
        else:
            cause = f"{type(error).__name__}: {reason}"
            remedy = "If the plain model runs on this batch, move that code out of the wrapped module."
        super().__init__(f"The model cannot be captured. At {line}\n{cause}. {remedy}")
        self.branches = branches


def _free_dims(tensor: torch.Tensor, *, fixed_images: bool) -> dict[int, Any]:
    fixed = image_dims(tensor) if fixed_images else ()
    return {dim: torch.export.Dim.AUTO for dim, size in enumerate(tensor.shape) if size > 1 and dim not in fixed}


def export(call: ModuleCall, answers: Sequence[bool], *, symbolic_len: bool = False) -> Exported:
    """Export a call with every size as free as the model allows. Branches beyond `answers` are answered with False.

    The model is left as it was. Some failures show what the next attempt must do otherwise.
    """
    by_name: tuple[type, ...] = ()
    converting: set[tuple[str, str]] = set()
    keeps_sizes, fixed_images, reuses = True, False, True
    while True:
        # Export takes one tensor passed twice for one input, and relates the sizes of a view to those of its base.
        examples = tuple(tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in call.tensors)
        free = tuple(_free_dims(tensor, fixed_images=fixed_images) for tensor in examples)
        exported, repeats = Exported(keeps_sizes=keeps_sizes), RepeatedOperators()
        try:
            with untouched(call) as state:
                wrapper = _TensorsOnly(
                    call, answers, exported, symbolic_len, by_name, state, repeats if reuses else None
                )
                with (
                    _quiet(),
                    torch_internals.unsolved_guards(),
                    torch_internals.lean_export(),
                    lines_on_nodes(),
                    shared_symbols(examples),
                    wrapper.inner.hidden(),
                    symbolic_numbers(converting),
                ):
                    exported.program = torch.export.export(
                        wrapper, examples, dynamic_shapes=(free,) if free else None, strict=False
                    )
            if not repeats.differentiated:
                return exported
        except CallByName as untraced:
            by_name = (*by_name, *untraced.args)
        except TangledImage:
            fixed_images = True
        except PlannerError:
            raise
        except Exception as error:
            if repeats.differentiated:
                continue
            if names := conversions(error) - converting:
                converting |= names
            elif exported.divides_sizes and keeps_sizes:  # The forward may need a tensor there.
                keeps_sizes = False
            else:
                raise ExportFailed(error, exported.branches) from error
        finally:
            reuses &= not repeats.differentiated
