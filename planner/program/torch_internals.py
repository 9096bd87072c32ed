"""All that planner uses of torch's private interfaces, and a check that it is still there.

No check here falls back on a default: one that cannot look must not pass. Workers import this module on older
releases of torch, so each name is looked up when it is used.
"""

from __future__ import annotations

import datetime
import functools
import importlib
import inspect
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from planner import patches
from planner.compat import zip_strict

MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_MEMBER_WALK = "_named_members"
OWN_CLASS = "planner_own_class"
"""On a class that stands in for a wrapper subclass, the attribute that has that subclass."""
ALL_TRUE = "_is_all_true"
"""The function with which distributions test their arguments."""
MODULE_CONVERSION, MODULE_REPLICATION = "_apply", "_replicate_for_data_parallel"
OPERATORS_MODULE = "torch._ops"
"""The Python module through which each operator is called."""
FUNCTION_MODULES = ("torch._tensor", "torch._jit_internal")
"""The private Python modules through which some of torch's functions are called."""
_SEALED = "_planner_sealed"
_imported: Callable[[str], Any] = functools.lru_cache(maxsize=None)(importlib.import_module)


def unhandled() -> AbstractContextManager[Any]:
    """A context in which subclasses of `Tensor` do not get to handle torch's functions."""
    return torch._C.DisableTorchFunctionSubclass()


def no_torch_function() -> Any:
    """The `__torch_function__` of a subclass that leaves everything to `__torch_dispatch__`."""
    return torch._C._disabled_torch_function_impl


def handled() -> AbstractContextManager[Any]:
    """A context that undoes `unhandled`."""
    return torch._C._EnableTorchFunction()


def without_storage(cls: Any, like: Tensor, device: torch.device) -> Any:
    """A tensor of a subclass with `__torch_dispatch__`. Asking for the address of its data raises."""
    tensor = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def undispatched(tensor: Tensor) -> Tensor:
    """An ordinary, detached tensor in the memory of one that has `__torch_dispatch__`."""
    with torch._C._DisableTorchDispatch():
        return tensor.detach()


def become(tensor: Tensor, other: Tensor) -> Tensor:
    """Make a tensor without a gradient that has `__torch_dispatch__` an ordinary one, in place. `other` is used up."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__ = Tensor
    vars(tensor).clear()
    return tensor


def before_data_assignments(prepare: Callable[[Tensor], object], reason: str) -> patches.Patch:
    """Have `a.data = b` call `prepare` on both, where either has `__torch_dispatch__`.

    The assignment runs no operator but a check of the types. Ordinary tensors lack the key that this is put under.
    """
    check, library = torch.ops.aten._has_compatible_shallow_copy_type.default, torch.library.Library("aten", "IMPL")

    def checking(target: Tensor, source: Tensor) -> bool:
        prepare(target)
        prepare(source)
        return check.decompose(target, source)

    library.impl(check, checking, "PythonTLSSnapshot")
    return patches.register("the check of types in `a.data = b`", library._destroy, "tensors", reason)


def seal(placeholder: Tensor) -> Tensor:
    """Keep a placeholder's memory from code that goes past `__torch_function__`, such as `torch.tensor(placeholder)`.

    Asking for its address raises. And it is marked as a negated view, which torch copies before any kernel reads it:
    `intercept_sealed` sees that copy. Unlike `__torch_dispatch__`, both pass to a tensor by an assignment to `.data`.
    """
    torch._C._set_throw_on_mutable_data_ptr(placeholder)
    torch._C._set_neg(placeholder, True)
    vars(placeholder.untyped_storage())[_SEALED] = True
    return placeholder


def is_sealed(tensor: Tensor) -> bool:
    """Whether a tensor has the memory of a placeholder that `seal` was given."""
    with unhandled():
        return tensor.layout == torch.strided and _SEALED in vars(tensor.untyped_storage())


def intercept_sealed(
    read: Callable[[Tensor], Tensor], view: Callable[[Tensor], Tensor], assign: Callable[[Tensor, Tensor], object]
) -> patches.Patch:
    """Have an operator that would read a sealed tensor get `read(tensor)`, and one that makes a view `view(tensor)`.

    Before each `a.data = b`, `assign(a, b)` is called, unless subclasses are `unhandled`.
    """
    aten, library, keys = torch.ops.aten, torch.library.Library("aten", "IMPL"), torch._C.DispatchKey
    check, exclude = aten._has_compatible_shallow_copy_type.default, torch._C._SetExcludeDispatchKeyGuard

    def kernel(operator: Any, replace: Callable[[Tensor], Tensor], /, *args: Any, **kwargs: Any) -> Any:
        # Fetching a value may recover from a fault, which needs autograd.
        with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False):
            given = [replace(arg) if isinstance(arg, Tensor) and is_sealed(arg) else arg for arg in args]
        with unhandled(), exclude(keys.Negative, True):
            result = operator(*given, **kwargs)
        return args[0] if operator._schema.is_mutable else result

    def checking(target: Tensor, source: Tensor) -> bool:
        if torch._C._is_torch_function_enabled():
            assign(target, source)
        return check.decompose(target, source)

    views = (aten.detach.default, aten.alias.default, aten.t.default)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That these take the place of kernels which only pass the call on.
        for operator in (aten.copy_.default, aten.set_.source_Tensor, *views):
            library.impl(operator, functools.partial(kernel, operator, view if operator in views else read), "Negative")
    for key in ("AutogradCPU", "AutogradCUDA", "Negative"):
        library.impl(check, checking, key)
    reason = "Constructors, `set_`, TorchScript and `a.data = b` do not ask a subclass, and would read a placeholder."
    return patches.register("kernels of aten for negated views", library._destroy, "pipeline", reason)


def owns_memory(tensor: Tensor) -> bool:
    """Whether torch has allocated a tensor's memory. It has not that of an array, a buffer or a mapped file."""
    if tensor.untyped_storage().resizable() or not tensor.is_cpu:
        return True
    try:
        torch._lazy_clone(tensor.detach())  # Only memory of torch's own can be copied on write.
    except RuntimeError:
        return False
    tensor.data_ptr()  # With the clone gone, this ends the copying on write, and copies nothing.
    return True


def drop_base(tensor: Tensor) -> None:
    """Let a view without a gradient stop holding the tensor that it was made from. It keeps its memory."""
    if tensor._base is not None and not tensor.requires_grad and not in_graph(tensor):
        with torch.inference_mode(False):
            torch._C._swap_tensor_impl(tensor, tensor.detach())


def counts_storage_users() -> bool:
    """Whether this torch has what `storage_users` needs. A worker's may be too old."""
    return hasattr(torch._C, "_storage_Use_Count")


def storage_users(tensor: Tensor) -> int:
    """How many tensors share the memory of `tensor`, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def storage_id(tensor: Tensor) -> int:
    """A number that the views of one tensor share, even where they have no memory."""
    return tensor.untyped_storage()._cdata


def in_graph(tensor: Tensor) -> bool:
    """Whether an autograd graph, a view or another holder inside torch refers to this very tensor."""
    return tensor._use_count() > torch.empty(0)._use_count()  # type: ignore[attr-defined]


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def in_backward() -> bool:
    """Whether autograd has called the code that asks."""
    return torch._C._current_graph_task_id() != -1


def version(tensor: Tensor) -> int:
    """A count of the writes to a tensor and its views."""
    return tensor._version


class MutedHook:
    """Holds the place of a gradient hook that is not to run."""

    def __call__(self, _: Tensor) -> None:
        pass


def gradient_hooks(tensor: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of the hooks that run before and after a tensor's gradient is accumulated, if it has any."""
    with unhandled():
        return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether a hook runs before or after the tensor's gradient is accumulated."""
    return any(not isinstance(hook, MutedHook) for table in gradient_hooks(tensor) for hook in table.values())


class BackwardPass(NamedTuple):
    """What `backward` or `autograd.grad` asks of the engine. Roots and inputs are tensors or `GradientEdge`s."""

    roots: tuple[Any, ...]
    gradients: tuple[Any, ...]
    retain_graph: bool
    create_graph: bool
    inputs: tuple[Any, ...]
    allow_unused: bool
    accumulates: bool


def around_backward_passes(handler: Callable[[Any, BackwardPass], Any], reason: str) -> patches.Patch:
    """Have each pass of autograd's engine be `handler(run, asked)`, where `run(asked)` is the plain one."""

    def engine(plain: Any, *args: Any, accumulate_grad: bool, **unused: bool) -> Any:
        def run(asked: BackwardPass) -> Any:
            return plain(*asked[:5], allow_unreachable=asked.allow_unused, accumulate_grad=asked.accumulates)

        fields: list[Any] = [*args, *unused.values(), accumulate_grad]
        return handler(run, BackwardPass(*fields))

    return patches.wrap(torch.autograd, "_engine_run_backward", engine, "pipeline", reason)


def vector_jacobian_products(roots: list[Tensor], gradients: list[Tensor], inputs: list[Tensor]) -> tuple[Any, ...]:
    """`autograd.grad`, past `around_backward_passes`. It keeps the graph, and makes one if gradients are on."""
    if not (roots and inputs):
        return (None,) * len(inputs)
    run, graph = torch.autograd.graph._engine_run_backward, torch.is_grad_enabled()
    return run(tuple(roots), tuple(gradients), True, graph, tuple(inputs), True, accumulate_grad=False)


def is_batched(tensor: Any) -> bool:
    """Whether a gradient stands for several, as under `is_grads_batched` or `vmap`."""
    functorch = torch._C._functorch
    return torch.is_tensor(tensor) and (functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor))


def in_transform() -> bool:
    """Whether a transform of `torch.func` has called the code that asks."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """Whether a level of forward-mode differentiation is open."""
    return torch.autograd.forward_ad._current_level >= 0


def outside_transforms() -> AbstractContextManager[Any]:
    """A context in which operators give ordinary tensors, though a transform of `torch.func` is under way."""
    return importlib.import_module("torch._functorch.pyfunctorch").temporarily_clear_interpreter_stack()


def before_transforms(prepare: Callable[[Any], Any], reason: str) -> AbstractContextManager[Any]:
    """A context in which the transforms of `torch.func` wrap `prepare(tensor)` in the place of an argument."""

    def wrapping(plain: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return plain(prepare(tensor), *args, **kwargs)

    return patches.together(
        patches.wrap(importlib.import_module(f"torch._functorch.{module}"), name, wrapping, "pipeline", reason)
        for module, name in (("eager_transforms", "_wrap_for_grad"), ("vmap", "_add_batch_dim"))
    )


def around_functional_calls(handler: Callable[[Any, nn.Module, Any], Any], reason: str) -> patches.Patch:
    """Have `functional_call(module, tensors, ...)` be `handler(run, module, tensors)`, with a plain `run`."""

    def call(plain: Any, module: nn.Module, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return handler(lambda given: plain(module, given, *args, **kwargs), module, tensors)

    return patches.wrap(nn.utils.stateless, "_functional_call", call, "pipeline", reason)


def around_exporters(handler: Callable[[Callable[[], Any], Any], Any], reason: str) -> AbstractContextManager[Any]:
    """Have an export of a module be `handler(run, module)`, also where the script has imported the exporter by name."""

    def wrap(owner: Any, name: str, first: str) -> patches.Patch:
        def call(plain: Any, /, *args: Any, **kwargs: Any) -> Any:
            return handler(functools.partial(plain, *args, **kwargs), args[0] if args else kwargs.get(first))

        return patches.wrap(owner, name, call, "pipeline", reason)

    def wrap_all() -> Iterator[AbstractContextManager[Any]]:
        yield from (wrap(owner, "trace_module", "mod") for owner in (torch.jit, torch.jit._trace))
        yield wrap(torch.jit, "_get_trace_graph", "f")
        yield wrap(torch.jit._recursive, "create_script_module", "nn_module")
        yield patches.after_import("torch.export._trace", lambda own: [wrap(own, "_export", "mod")], "pipeline")

    return patches.together(wrap_all())


def around_script_saves(around: Callable[..., Any], reason: str) -> AbstractContextManager[Any]:
    """Have each way to save a module of TorchScript be `around(plain, *args, **kwargs)`."""
    names = ("save", "save_to_buffer", "_save_for_lite_interpreter", "_save_to_buffer_for_lite_interpreter")
    owners = (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule)
    pairs = [(owner, name) for owner in owners for name in names if name in vars(owner)]
    return patches.together(patches.wrap(owner, name, around, "pipeline", reason) for owner, name in pairs)


def counts_flops() -> bool:
    """Whether torch's `FlopCounterMode` is on."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live tables of a module's own parameters and buffers."""
    return module._parameters, module._buffers


def member_tables(attributes: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live tables of a module's own parameters and sub-modules, from its `vars`. TorchScript's are no dicts."""
    return attributes["_parameters"], attributes["_modules"]


def around_clipping(handler: Callable[..., Any], reason: str) -> AbstractContextManager[Any]:
    """Have `clip_grad_norm_` be `handler(plain, *args, **kwargs)`, also where the script has imported it by name.

    The function is a wrapper that switches gradients off, and its closure has the code.
    """

    def replace(cell: Any) -> patches.Patch:
        plain = cell.cell_contents
        cell.cell_contents = functools.partial(handler, plain)
        return patches.register("clip_grad_norm_", lambda: setattr(cell, "cell_contents", plain), "pipeline", reason)

    wrapper: Any = nn.utils.clip_grad.clip_grad_norm_
    inner = getattr(wrapper, "__wrapped__", None)
    return patches.together(replace(cell) for cell in wrapper.__closure__ or () if cell.cell_contents is inner)


def convert_module(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Do what `module.to` and its kin end in, whatever the instance has in its place."""
    return type(module)._apply(module, *args, **kwargs)


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of a module's own buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def unscale_gradients(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Multiply gradients in place, and set `found_inf` if any was not finite, as `GradScaler` does."""
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, inverse_scale)


def around_grouping_by_device(handler: Callable[..., Any], reason: str) -> patches.Patch:
    """Call `handler(plain, lists, with_indices)` where torch's optimizers sort tensors by device."""
    return patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", handler, "tensors", reason)


def step_hooks(optimizer: torch.optim.Optimizer) -> tuple[OrderedDict[int, Any], OrderedDict[int, Any]]:
    """The live tables of the hooks that run before and after an optimizer's step."""
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks  # type: ignore[return-value]


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    """The live table of the hooks that run after a module's forward."""
    return module._forward_hooks


def inside(tensor: Any) -> dict[str, Tensor]:
    """The tensors that a wrapper subclass consists of, by attribute. An ordinary tensor has none."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return {}
    with unhandled():
        return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def rewrapper(wrapper: Any) -> Callable[[dict[str, Tensor]], Tensor]:
    """A maker of wrappers like this one, around other tensors. They are of the class that it has by itself."""
    cls = vars(type(wrapper)).get(OWN_CLASS, type(wrapper))
    with unhandled():
        settings, size, stride = wrapper.__tensor_flatten__()[1], wrapper.shape, wrapper.stride()
    return lambda tensors: cls.__tensor_unflatten__(tensors, settings, size, stride)


def has_backward_hooks(module: nn.Module) -> bool:
    """Whether a hook runs before or after the module's backward."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_backward_hooks() -> bool:
    """Whether a backward hook is registered for all modules."""
    return bool(nn.modules.module._global_backward_hooks or nn.modules.module._global_backward_pre_hooks)


def _global_hooks() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{table}") for table in MODULE_HOOKS]


def has_global_hooks() -> bool:
    """Whether a hook of any kind is registered for all modules."""
    return any(_global_hooks())


@contextmanager
def without_global_hooks() -> Iterator[None]:
    """A context in which no hook is registered for all modules."""
    before = [(table, dict(table)) for table in _global_hooks()]
    try:
        for table, _ in before:
            table.clear()
        yield
    finally:
        for table, hooks in before:
            table.update(hooks)


def has_partial_backward_hooks(module: nn.Module) -> bool:
    """Whether a hook of `register_backward_hook` runs for the module, which sees only its last operator."""
    return bool(module._get_backward_hooks()[1])


def after_this_backward(action: Callable[[], None]) -> None:
    """Have autograd call a function once the running pass has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def reaches_first_input() -> bool:
    """Whether the pass will add to the `.grad` of the leaf that is the first input of the running node."""
    following = torch._C._current_autograd_node().next_functions[0][0]
    return following is not None and torch._C._will_engine_execute_node(following)


def keeps_graph() -> bool:
    """Whether the running pass of autograd leaves its graph for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def accumulates_a_gradient() -> bool:
    """Whether autograd is adding to a leaf's `.grad`."""
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def derived_attributes(module: nn.Module) -> dict[str, Any]:
    """The attributes that torch's weight norm, spectral norm and pruning compute before each use, with their hooks."""
    hooks = module._forward_pre_hooks.values()
    own = (hook for hook in hooks if any(cls.__module__.startswith("torch.nn.utils") for cls in type(hook).__mro__))
    return {vars(hook).get("name") or vars(hook)["_tensor_name"]: hook for hook in own}


def custom_function(node: Any) -> Any:
    """The `autograd.Function` behind a node of a backward graph, or None for a node of torch's own."""
    custom = isinstance(node, torch.autograd.function.FunctionCtx)
    return node._forward_cls if custom else None


def intercepted_functions(handler: Callable[..., Any], scope: patches.Scope = "thread") -> patches.Patch:
    """A context in which this thread's `cls.apply(*args)` is `handler(cls, args, plain)`, for any `autograd.Function`.

    Up to torch 2.13 it replaces what `Function.apply` itself calls, and so also sees an `apply` that was looked up
    earlier. From 2.14 on that is one C function, which can only be replaced for later lookups.
    """
    function, thread = torch.autograd.Function, threading.get_ident()
    found = vars(function)["apply"]  # It may be that of an outer context.
    in_python = isinstance(found, classmethod) and found.__func__.__module__ != __name__
    base = torch.autograd.function._SingleLevelFunction if in_python else function
    original = vars(torch._C._FunctionBase)["apply"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        def plain() -> Any:
            return original.__get__(None, cls)(*args, **kwargs)

        if not in_python and cls.setup_context is not function.setup_context:  # That gets the defaults too.
            (bound := inspect.signature(cls.forward).bind(*args, **kwargs)).apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return handler(cls, args, plain) if threading.get_ident() == thread and not kwargs else plain()

    return patches.replace(base, "apply", classmethod(apply), scope, "No mode hears of a custom Function's call.")


def is_fake(tensor: Tensor) -> bool:
    """Whether a tensor is one of export's stand-ins, which have no values."""
    return isinstance(tensor, _imported("torch._subclasses").FakeTensor)


@contextmanager
def untraced() -> Iterator[None]:
    """A context in which operators on real tensors run at once, though an export is under way."""
    with torch.utils._python_dispatch._disable_current_modes():
        yield


def fakes_report(device_for: Callable[[FrameType], torch.device | None]) -> AbstractContextManager[Any]:
    """A context in which export's stand-ins report the device, if any, that `device_for` gives for the asking frame.

    They answer `.device` in Python, so no mode hears of it.
    """
    fake = importlib.import_module("torch._subclasses").FakeTensor
    plain = fake.device.fget

    def device(tensor: Tensor) -> torch.device:
        own: Any = inspect.currentframe()
        asking, own = own.f_back, None  # A frame that holds itself would live until a collection.
        return device_for(asking) or plain(tensor)

    return patches.replace(fake, "device", property(device), "thread", "A script for a GPU is traced on the host.")


def custom_functions_cast_on_the_cpu() -> AbstractContextManager[Any]:
    """A context in which `torch.amp.custom_fwd(device_type="cuda", cast_inputs=...)` casts tensors on the CPU."""

    def cast(plain: Any, value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return plain(value, "cpu" if device_type == "cuda" else device_type, dtype)

    return patches.wrap(torch.amp.autocast_mode, "_cast", cast, "thread", "A script for a GPU is traced on the host.")


def without_memory(like: Tensor, device: torch.device, lender: Tensor | None = None) -> Tensor:
    """A tensor on a GPU that takes none of its memory. Its values can be read only while a `lender` of them lives."""
    address = 0 if lender is None else lender.data_ptr()
    storage = torch._C._construct_storage_from_data_pointer(address, device, like.numel() * like.element_size())
    return torch.empty(0, dtype=like.dtype, device=device).set_(storage).view(like.shape).detach()


def unbatched(tensor: Tensor) -> Tensor:
    """The tensor that `vmap` has wrapped in this one. Any other is returned as it is."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def leaves(value: Any) -> list[Any]:
    """All that nested containers hold."""
    if (cls := type(value)) in (tuple, list, dict):
        return [leaf for item in (value.values() if cls is dict else value) for leaf in leaves(item)]
    if isinstance(value, (Tensor, int, float, str, type(None), torch.SymInt, torch.dtype, slice, type(...))):
        return [value]
    return _imported("torch.utils._pytree").tree_leaves(value)


def unsolved_guards() -> AbstractContextManager[Any]:
    """A context in which export keeps its guards as they are. It solves them only to suggest ranges, and may fail."""

    def freeze(_plain: Any, fake_mode: Any, **_: Any) -> None:
        fake_mode.shape_env.frozen = True

    trace = importlib.import_module("torch.export._trace")
    return patches.wrap(trace, "produce_guards_and_solve_constraints", freeze, "thread", "Solving guards may fail.")


def _proxies() -> Any:
    return _imported("torch.fx.experimental.proxy_tensor")


def around_traced_operators(handler: Callable[..., Any]) -> AbstractContextManager[Any]:
    """A context in which export records an operator as `handler(plain, tracer, operator, args, kwargs)`.

    `plain()` adds the node and works the results out. The tracer is None where export does more than that.
    """

    def call(plain: Any, mode: Any, operator: Any, before_autograd: bool, args: Any, kwargs: Any) -> Any:
        run = functools.partial(plain, mode, operator, before_autograd, args, kwargs)
        own = hasattr(mode, "decomposition_table")  # torch 2.9 has it in a global.
        table = mode.decomposition_table if own else _proxies().CURRENT_DECOMPOSITION_TABLE
        does_more = not before_autograd or operator in table or in_transform() or in_forward_mode()
        return handler(run, None if does_more else mode.tracer, operator, args, kwargs)

    return patches.wrap(_proxies(), "proxy_call", call, "thread", "Like blocks apply like operators to like tensors.")


def current_tracer() -> Any:
    """The tracer that `around_traced_operators` would now be given."""
    mode = torch._ops._get_dispatch_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY)
    return None if mode is None or in_transform() or in_forward_mode() else mode.tracer


@contextmanager
def below_the_tracer() -> Iterator[None]:
    """A context like that in which the handler of `around_traced_operators` runs."""
    mode = torch._ops._pop_mode_from_pre_dispatch()
    try:
        yield
    finally:
        torch._ops._set_mode_pre_dispatch(mode)


def function_modes() -> list[Any]:
    """The modes that now hear of torch's functions."""
    return torch.overrides._get_current_function_mode_stack()


def without_function_modes() -> AbstractContextManager[Any]:
    """A context in which neither modes nor subclasses hear of torch's functions."""
    return torch._C.DisableTorchFunction()


def dispatch_state() -> tuple[Any, ...]:
    """What decides, beside its arguments, which kernels an operator comes to and which dtype it gives."""
    keys = torch._C._dispatch_tls_local_include_set().raw_repr(), torch._C._dispatch_tls_local_exclude_set().raw_repr()
    dtypes = torch.get_default_dtype(), torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")
    settings = torch.are_deterministic_algorithms_enabled(), _imported("torch.utils._device").CURRENT_DEVICE
    return keys, dtypes, settings, torch.is_grad_enabled()


def node_of_tensor(tracer: Any, tensor: Tensor) -> Any:
    """The node of a stand-in, if export has made it."""
    slot = tracer.tensor_tracker.get(tensor)
    return slot.proxy.node if slot is not None and is_fake(tensor) else None


def has_known_values(tracer: Any, fake: Any) -> bool:
    """Whether export carries the values of a stand-in that has a node, as it does for small constants."""
    return fake.constant is not None or tracer.tensor_tracker[fake].constant is not None


def node_of_size(tracer: Any, size: torch.SymInt) -> Any:
    """The node of a symbolic size, or the number that it has turned out to be."""
    found = _proxies().fetch_sym_proxy(tracer)(size)
    return getattr(found, "node", found)


def add_node(tracer: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """Append a call to the graph that is being traced. Of export's notes, it gets only that of the running module."""
    node = tracer.graph.create_node("call_function", operator, name=name)
    node.args, node.kwargs = args, kwargs  # Given at once, they would be searched for sizes, which takes longer.
    node.meta["nn_module_stack"] = tracer.module_stack
    return node


def track_result(tracer: Any, node: Any, result: Any) -> None:
    """Have export take stand-ins for a node's result. One alone is itself the node's example, until `keep_example`."""
    proxy = torch.fx.Proxy(node, tracer)
    if isinstance(result, Tensor):
        node.meta["val"], tracer.tensor_tracker[result] = result, _proxies()._ProxyTensor(proxy, None)
    else:
        _proxies().track_tensor_tree(result, proxy, constant=None, tracer=tracer)


def keep_example(node: Any) -> None:
    """Give a node a copy of its example in the same memory, which no later change of the stand-in's shape reaches."""
    node.meta["val"] = _proxies().extract_val(node.meta["val"])


@contextmanager
def uncached(fake: Any) -> Iterator[None]:
    """A context in which a stand-in's mode keeps no results. To keep one takes longer than to work it out."""
    before, fake.fake_mode.cache_enabled = fake.fake_mode.cache_enabled, False
    try:
        yield
    finally:
        fake.fake_mode.cache_enabled = before


def with_backward(function: type, *args: Any) -> Any:
    """Apply an `autograd.Function` past `intercepted_functions`."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)(*args)


class FakeTemplate:
    """Makes stand-ins with the sizes, strides, dtype and device of one, and does no arithmetic with its sizes."""

    def __init__(self, fake: Any) -> None:
        self._geometry, self._mode = (fake.shape, fake.stride(), fake.storage_offset()), fake.fake_mode
        self._in_kernel = _imported("torch._subclasses.fake_tensor").in_kernel_invocation_manager
        self._dtype, self._device = fake.dtype, fake.fake_device
        self._class: Any = type(fake)
        self._meta: Tensor | None = None
        self._attributes: dict[str, Any] = {}

    def _around(self, meta: Tensor) -> Tensor:
        """The class's own constructor is slow, so later stand-ins take the attributes that it gave the first."""
        if not self._attributes or self._mode._allow_unsafe_data_ptr_access:
            self._attributes = dict(vars(fake := self._class.__new__(self._class, self._mode, meta, self._device)))
            return fake
        fake = Tensor._make_subclass(self._class, meta, dispatch_device=True, device_for_backend_keys=self._device)
        torch._C._set_throw_on_mutable_data_ptr(fake)
        vars(fake).update(self._attributes)
        return fake

    def new(self) -> Tensor:
        """One at the start of memory of its own."""
        with torch._C._DisablePythonDispatcher(), torch._C._DisableTorchDispatch():
            if self._meta is None:
                self._meta = torch.empty_strided(*self._geometry[:2], dtype=self._dtype, device="meta")
            return self._around(torch._lazy_clone(self._meta))

    def view(self, base: Tensor) -> Tensor:
        """One that autograd knows as a view of another."""
        with torch._C._DisablePythonDispatcher(), self._in_kernel(self._mode), torch._C._AutoDispatchBelowAutograd():
            meta = base.as_strided(*self._geometry).detach()
        made, plain = self._around(meta), self._mode.dispatch

        def dispatch(operator: Any, *args: Any) -> Any:
            return made if operator is torch.ops.aten.as_strided.default else plain(operator, *args)

        self._mode.dispatch = dispatch
        try:
            with torch._C._DisablePythonDispatcher():
                return base.as_strided(*self._geometry)
        finally:
            del self._mode.dispatch


def around_fake_inputs(handler: Callable[[Any, Any], Any]) -> AbstractContextManager[Any]:
    """A context in which export's stand-in for an input is `handler(plain, input)`, where `plain()` makes its own."""

    def fakify(plain: Any, mode: Any, path: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return handler(lambda: plain(mode, path, value, *args, **kwargs), value)

    utils = importlib.import_module("torch._export.non_strict_utils")
    return patches.wrap(utils, "fakify", fakify, "thread", "Like inputs can share their symbols.")


def lean_export() -> AbstractContextManager[Any]:
    """A context in which export leaves out what only a program needs that is run or stored as it is."""

    def nothing(*_: Any, **__: Any) -> None:
        pass

    def call_module(_plain: Any, tracer: Any, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        path, outer = tracer.path_of_module(module), tracer.module_stack
        tracer.module_stack = {path: (path, type(module).__name__)}  # Only the innermost.
        try:
            return forward(*args, **kwargs)
        finally:
            tracer.module_stack = outer

    def compute_size(plain: Any, mode: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Most arithmetic on sizes is for a guard, so its node is made only when an operator takes it."""
        sizes = [each.node for each in leaves(args) if hasattr(each, "node")]
        before = mode.tracer.enable_thunkify
        mode.tracer.enable_thunkify = before or all(size.has_hint() for size in sizes)
        try:
            return plain(mode, function, types, args, kwargs)
        finally:
            mode.tracer.enable_thunkify = before

    needless = [
        (torch.fx.GraphModule, "recompile"),
        (_proxies(), "_extract_tensor_metadata"),
        (importlib.import_module("torch._export.utils"), "_insert_aten_to_metadata_assert_pass"),
        (importlib.import_module("torch.export._trace"), "_replace_unbacked_bindings"),
    ]
    changes: list[tuple[Any, str, Any]] = [(*each, nothing) for each in needless]
    changes.append((torch.fx.Tracer, "call_module", call_module))
    changes.append((_proxies().ProxyTorchDispatchMode, "__sym_dispatch__", compute_size))
    return patches.together(patches.wrap(*each, "thread", "Only the nodes are read.") for each in changes)


def export_denied(reason: str) -> AbstractContextManager[Any]:
    """A context in which `torch.compiler.is_compiling` and `is_exporting` are false, however they were looked up."""
    flags = ("_is_compiling_flag", "_is_exporting_flag")
    return patches.together(patches.replace(torch.compiler, flag, False, "thread", reason) for flag in flags)


def unbatched_vmap() -> AbstractContextManager[Any]:
    """A context in which export records `vmap` as the ordinary operators that it comes to."""
    apis, utils = map(importlib.import_module, ("torch._functorch.apis", "torch._export.utils"))
    proxies = importlib.import_module("torch.fx.experimental.proxy_tensor")
    reason = "Export would record `vmap` as operators that no worker has."

    def vmap(plain: Any, *args: Any, **kwargs: Any) -> Any:
        mode = proxies.get_proxy_mode()
        if mode is None or not mode.pre_dispatch:
            return plain(*args, **kwargs)
        hidden = patches.replace(utils, "_maybe_find_pre_dispatch_tf_mode_for_export", lambda: None, "thread", reason)
        settings = mode.tracer, mode.tracing_mode, False, mode._allow_fake_constant, False
        with hidden, proxies.disable_proxy_modes_tracing(), proxies.ProxyTorchDispatchMode(*settings):
            return plain(*args, **kwargs)

    return patches.wrap(apis, "vmap_impl", vmap, "thread", reason)


def intercepted_scripts(handler: Callable[..., Any]) -> AbstractContextManager[Any]:
    """A context in which this thread's call of TorchScript `code` is `handler(code, *args, **kwargs)`."""

    def call(_plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(*args, **kwargs)

    return patches.together(
        patches.wrap(cls, "__call__", call, "thread", "Export cannot look into TorchScript.")
        for cls in (torch._C.ScriptFunction, torch._C.ScriptMethod)
    )


def script_attribute(module: Any, name: str) -> Any:
    """An attribute, a weight or a sub-module of a module, as TorchScript's code sees it."""
    if isinstance(module, torch._C.ScriptModule):
        return module.getattr(name)  # type: ignore[attr-defined]
    return getattr(module, name)


def script_attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """A scripted module's own attributes and weights, which are not in its `__dict__`. Lists come as copies."""
    named = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return {name: value for name, value in named if not isinstance(value, torch._C.ScriptModule)}


def script_constant(node: Any) -> Any:
    """The value of a constant in TorchScript. Tracing makes tensors of the numbers that it computes with."""
    value = node.output().toIValue()
    if not isinstance(value, Tensor):
        return value
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        return value.item() if value.dim() == 0 and value.dtype in (torch.int64, torch.float64) else value


def call_script_operator(node: Any, inputs: list[Any]) -> Any:
    """Call the operator of a node of TorchScript, which gives every argument by position."""
    known = torch._C.parse_schema(node.schema())
    namespace, name = known.name.split("::")
    operator = getattr(getattr(getattr(torch.ops, namespace), name), known.overload_name or "default")
    named = {each.name: value for each, value in zip_strict(known.arguments, inputs) if each.kwarg_only}
    return operator(*inputs[: len(inputs) - len(named)], **named)


RAW_SPARSE_ACCESSORS = ("_values", "_indices", "_nnz")
"""The methods that show a sparse tensor's entries as they are, whether or not it is coalesced."""


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a COO tensor as they are, though it may not be coalesced."""
    return tensor._indices(), tensor._values()


def original_expression(size: torch.SymInt) -> Any:
    """The expression that a size was born with, before tracing found it equal to another."""
    return size.node._expr


def is_operator(target: Any) -> bool:
    """Whether something is one overload of an operator, such as `aten.add.Tensor`."""
    return isinstance(target, torch._ops.OpOverload)


def schema(operator: Any) -> Any:
    """The arguments and results of an operator's overload."""
    return operator._schema


def has_kernel(operator: Any) -> bool:
    """Whether the dispatcher knows an operator. It does not know TorchScript's built-ins."""
    return torch._C._dispatch_has_kernel(operator.name())


def custom_operator_module(name: str) -> str | None:
    """The module in which `torch.library.custom_op` defined `namespace::name`, if it did."""
    if not hasattr(torch.library, "custom_op"):
        return None
    definition = torch._library.custom_ops.OPDEFS.get(name)
    return definition._init_fn.__module__ if definition else None


def compiled_namespace(frame: FrameType) -> str | None:
    """The namespace of the operator that a frame of `OPERATORS_MODULE` calls, if it is another package's than torch's,
    and has a kernel that is not Python's."""
    operator = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
    packet = getattr(operator, "overloadpacket", operator) if isinstance(operator, torch._ops.OpOverload) else operator
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    namespace, name = packet._qualified_op_name.split("::")
    if namespace in ("aten", "prims", "prim", "profiler", "quantized") or custom_operator_module(
        f"{namespace}::{name}"
    ):
        return None
    return None if any(key.startswith(f"{namespace}/{name}") for key in torch.library._impls) else namespace


def custom_operator_functions(name: str) -> tuple[Any, ...]:
    """The Python functions that compute a `torch.library.custom_op` and its gradients. Another operator has none."""
    if custom_operator_module(name) is None:
        return ()
    own = torch._library.custom_ops.OPDEFS[name]
    # torch wraps each kernel in closures, so only they lead to one that was registered for a type of device.
    kernels = [cell.cell_contents for f in own._backend_fns.values() for cell in inspect.unwrap(f).__closure__ or ()]
    found = (own._init_fn, own._backward_fn, own._setup_context_fn, *kernels)
    return tuple(dict.fromkeys(each for each in found if inspect.isfunction(each)))


def call_kernel(operator: Any, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator's own kernel for a device, so that a mode hears of the operators inside it."""
    key = getattr(torch._C.DispatchKey, device.type.upper())
    return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def free_pinned_memory() -> None:
    """Give up the pinned memory that torch keeps for reuse, in the releases that can."""
    getattr(torch._C, "_host_emptyCache", lambda: None)()


def free_cublas_workspaces() -> None:
    """Give up cuBLAS's workspaces, which the next product makes anew. Only CUDA's builds of torch have any."""
    getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)()


def gloo_options(address: str, timeout: datetime.timedelta) -> Any:
    """Options for a Gloo group with one thread, that uses the interface of `address` alone."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout, options._threads = timeout, 1
    return options


def abort_group(group: Any) -> None:
    """Stop the transfers of an NCCL group, in the releases of torch that can."""
    getattr(group, "abort", getattr(group, "_abort", lambda: None))()


def _counts_users() -> bool:
    tensor = torch.zeros(1)
    before, _alias = storage_users(tensor), tensor.detach()
    return (before, storage_users(tensor)) == (1, 2)


def _seals() -> bool:
    return is_sealed(sealed := seal(torch.zeros(1))) and sealed.is_neg()


def _tells_borrowed_memory() -> bool:
    (own := torch.zeros(1, dtype=torch.float32, device="cpu")).numpy()
    return owns_memory(own) and not owns_memory(torch.frombuffer(bytearray(1), dtype=torch.uint8))


def _drops_bases() -> bool:
    drop_base(view := torch.zeros(1)[:])
    return storage_users(view) == 1


def _sees_graphs() -> bool:
    tensor = torch.zeros(1, requires_grad=True)
    before, _product = in_graph(tensor), tensor * tensor
    return not before and in_graph(tensor)


def _sees_gradient_hooks() -> bool:
    plain, before, after = (torch.zeros(1, requires_grad=True) for _ in range(3))
    before.register_hook(lambda _: None)
    after.register_post_accumulate_grad_hook(lambda _: None)
    return [*map(has_gradient_hooks, (plain, before, after))] == [False, True, True]


def _sees_custom_functions() -> bool:
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

    return custom_function(Probe.apply(torch.zeros(1, requires_grad=True)).grad_fn) is Probe


def _intercepts_functions() -> bool:
    probe: Any = type("Probe", (torch.autograd.Function,), {})
    with intercepted_functions(lambda cls, args, plain: args):
        return probe.apply(1) == (1,)


def _holds_hook(table: str) -> bool:
    module = nn.Module()
    getattr(module, "register" + table.replace("_backward", "_full_backward").rstrip("s"))(lambda *_: None)
    return len(vars(module)[table]) == 1


def _converts_in_one_place() -> bool:
    module = nn.Module()
    vars(module)[MODULE_CONVERSION] = lambda *_: MODULE_CONVERSION
    return all(result == MODULE_CONVERSION for result in (module.cpu(), module.to("cpu")))


def _knows_sizes() -> bool:
    shapes = importlib.import_module("torch.fx.experimental.symbolic_shapes")
    return original_expression(shapes.ShapeEnv().create_unbacked_symint()).is_Symbol


def _casts_inputs() -> bool:
    tensor = torch.ones(1, dtype=torch.float32, device="cpu")
    return torch.amp.autocast_mode._cast(tensor, "cpu", torch.float16).dtype == torch.float16


def _bare_optimizer() -> torch.optim.Optimizer:
    return torch.optim.SGD([torch.zeros(1)])


def _each(probe: Callable[[str], object], owner: str, *names: str) -> dict[str, Callable[[], object]]:
    return {f"{owner}.{name}": lambda name=name: probe(name) for name in names}  # type: ignore[misc]


NEEDED: dict[str, Callable[[], object]] = {
    "torch._C.DisableTorchFunctionSubclass": unhandled,
    "torch._C._disabled_torch_function_impl": no_torch_function,
    "torch._C._EnableTorchFunction": lambda: torch._C._EnableTorchFunction,
    "torch._C._DisableTorchDispatch": lambda: undispatched(torch.ones(1)),
    "Tensor._make_wrapper_subclass": lambda: Tensor._make_wrapper_subclass,
    "torch._C._set_throw_on_mutable_data_ptr": lambda: torch._C._set_throw_on_mutable_data_ptr,
    "UntypedStorage._cdata": lambda: storage_id(torch.zeros(1)),
    "torch._C._storage_Use_Count": _counts_users,
    "torch._C._set_neg or _set_throw_on_mutable_data_ptr": _seals,
    "torch._C._SetExcludeDispatchKeyGuard": lambda: torch._C._SetExcludeDispatchKeyGuard,
    "torch._C._is_torch_function_enabled": lambda: torch._C._is_torch_function_enabled,
    "Library._destroy": lambda: torch.library.Library._destroy,
    "torch._lazy_clone": _tells_borrowed_memory,
    "torch._C._swap_tensor_impl": _drops_bases,
    "Tensor._use_count": _sees_graphs,
    "Tensor._base": lambda: view_base(torch.zeros(1)[:]) is not None,
    "torch._C._current_graph_task_id": lambda: in_backward() in (False, True),
    "torch._C._current_autograd_node": lambda: accumulates_a_gradient() in (False, True),
    "torch._C._autograd._get_current_graph_task_keep_graph": lambda: keeps_graph() in (False, True),
    **_each(lambda name: hasattr(torch._C, name), "torch._C", "_will_engine_execute_node"),
    "Variable._execution_engine": lambda: torch.autograd.Variable._execution_engine.queue_callback,
    "Module._get_backward_hooks": lambda: has_partial_backward_hooks(nn.Module()) in (False, True),
    "torch.nn.modules.module._global_forward_hooks and its kin": _global_hooks,
    "Tensor._version": lambda: version(torch.zeros(1).add_(1)) > version(torch.zeros(1)),
    "Tensor._backward_hooks or Tensor._post_accumulate_grad_hooks": _sees_gradient_hooks,
    "torch.autograd._engine_run_backward": lambda: vars(torch.autograd)["_engine_run_backward"],
    "torch._C._functorch.is_legacy_batchedtensor": lambda: not is_batched(torch.zeros(1)),
    "torch._C._are_functorch_transforms_active": lambda: torch._C._are_functorch_transforms_active,
    "torch.autograd.forward_ad._current_level": lambda: in_forward_mode() in (False, True),
    "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack": outside_transforms,
    "torch.nn.utils.stateless._functional_call": lambda: nn.utils.stateless._functional_call,
    **_each(_holds_hook, "Module", *MODULE_HOOKS),
    **_each(lambda name: name in vars(nn.Module()), "Module", *MODULE_MEMBERS),
    f"Module.{MODULE_CONVERSION}": _converts_in_one_place,
    f"Module.{MODULE_REPLICATION}": lambda: hasattr(nn.Module, MODULE_REPLICATION),
    "Module._non_persistent_buffers_set": lambda: unsaved_buffers(nn.Module()) == set(),
    **_each(
        lambda name: isinstance(getattr(nn.modules.module, name), dict),
        "torch.nn.modules.module",
        "_global_backward_hooks",
        "_global_backward_pre_hooks",
    ),
    **_each(lambda name: hasattr(torch.compiler, name), "torch.compiler", "_is_compiling_flag", "_is_exporting_flag"),
    "Optimizer._optimizer_step_pre_hooks or _optimizer_step_post_hooks": lambda: step_hooks(_bare_optimizer()),
    "the _forward_cls of an autograd.Function's node": _sees_custom_functions,
    "torch.autograd.function._SingleLevelFunction": _intercepts_functions,
    "torch._subclasses.FakeTensor": lambda: not is_fake(torch.zeros(1)),
    "torch.utils._pytree.tree_leaves": lambda: leaves(OrderedDict(a=[1])) == [1],
    "torch.export._trace.produce_guards_and_solve_constraints": lambda: (
        importlib.import_module("torch.export._trace").produce_guards_and_solve_constraints
    ),
    **_each(
        lambda name: getattr(_proxies(), name),
        "torch.fx.experimental.proxy_tensor",
        *("proxy_call", "fetch_sym_proxy", "track_tensor_tree", "_ProxyTensor", "_extract_tensor_metadata"),
        "extract_val",
    ),
    **_each(
        lambda name: getattr(torch._ops, name),
        "torch._ops",
        *("_get_dispatch_mode_pre_dispatch", "_pop_mode_from_pre_dispatch", "_set_mode_pre_dispatch"),
    ),
    "torch.overrides._get_current_function_mode_stack": lambda: isinstance(function_modes(), list),
    "torch._C._dispatch_tls_local_include_set": dispatch_state,
    "torch._functorch.apis.vmap_impl": lambda: importlib.import_module("torch._functorch.apis").vmap_impl,
    "torch.utils._python_dispatch._disable_current_modes": lambda: torch.utils._python_dispatch._disable_current_modes,
    "torch._C._construct_storage_from_data_pointer": lambda: torch._C._construct_storage_from_data_pointer,
    "torch._C._group_tensors_by_device_and_dtype": lambda: torch._C._group_tensors_by_device_and_dtype,
    "torch.amp.autocast_mode._cast": _casts_inputs,
    "SymNode._expr": _knows_sizes,
    "torch._ops.OpOverload": lambda: is_operator(torch.ops.aten.neg.default),
    "OpOverload.redispatch": lambda: call_kernel(
        torch.ops.aten.neg.default, torch.device("cpu"), [torch.ones(1, device="cpu")], {}
    ),
    "OpOverload._schema": lambda: schema(torch.ops.aten.neg.default).arguments,
    "torch._C._dispatch_has_kernel": lambda: has_kernel(torch.ops.aten.neg.default),
    "torch._library.custom_ops.OPDEFS": lambda: custom_operator_module("aten::neg") is None,
}
"""What the driver needs, each with a trial that gives a true value if it is there and works as expected."""


def missing() -> list[str]:
    """The names of the private interfaces that this torch lacks, or that behave otherwise in it."""

    def works(trial: Callable[[], object]) -> bool:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                return bool(trial())
        except Exception:
            return False

    return [name for name, trial in NEEDED.items() if not works(trial)]
