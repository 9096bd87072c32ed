"""Follows a script's calls of modules and its optimizers' steps, and tells a listener of those of its models.

`Module.__call__` is replaced, since torch has already looked up `forward` when it runs a module's hooks.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from planner import patches
from planner.frontend.adapters import called_module, with_adapters
from planner.frontend.exporting import following_exporters, is_exporting
from planner.frontend.optimizers.stepping import parameters_of
from planner.frontend.pipeline import pipelines_in
from planner.frontend.stand_ins import ForwardWrapper
from planner.launch import choice, training_step
from planner.launch.choice import ModuleScan, is_compiled, trains, unwrapped
from planner.launch.placement import autocast_of, placing_on_the_host
from planner.program.optimizers import is_rebuilt


class FoundModel:
    """A module that was found to be worth parallelizing. This does not keep it alive."""

    def __init__(self, module: nn.Module, label: str, name: str | None, *, frozen: bool, whole_steps: bool) -> None:
        self._module, self.label, self.name, self.whole_steps = weakref.ref(module), label, name, whole_steps
        """No other model of the script has its `label`. `name` is the one that `--model` has for it."""
        self.frozen = frozen
        """Whether it was found at a call that does not train it."""
        self.holders: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """The modules that had it inside by then."""
        self.stepped: set[int] = set()
        """The ids of its optimizers that have taken their part of this step."""
        self.idle: set[int] = set()
        self._wrapper: Callable[[], ForwardWrapper | None] = lambda: None

    def wrap_forward(self, around: Callable[..., Any]) -> None:
        """Have each call of the module's forward be `around(forward, *args, **kwargs)`."""
        self._wrapper = weakref.ref(ForwardWrapper(self.called, around))

    def unwrap_forward(self) -> None:
        """Undo that, if it was done."""
        if wrapper := self._wrapper():
            wrapper.remove()

    def get(self) -> nn.Module | None:
        """The module, with its adapters if it has any, unless it is gone."""
        return self._module()

    @property
    def module(self) -> nn.Module:
        """The same, for a caller that holds it."""
        module = self._module()
        assert module is not None
        return module

    @property
    def called(self) -> nn.Module:
        """The module that the script calls."""
        return called_module(self.module)


class ModelListener(Protocol):
    """What is done with a script's models."""

    def start(self, model: FoundModel, optimizers: Sequence[Optimizer]) -> None:
        """A model is about to be called: for training for the first time, unless it is frozen."""

    def stop(self, model: FoundModel) -> None:
        """A frozen model is no model any more: it is about to train, or has turned out to be a part of one."""

    def note_own_pipeline(self) -> None:
        """The script calls a module that it has parallelized itself."""

    def call(self, model: FoundModel, run: Callable[[], Any], arguments: Any) -> Any:
        """Carry out a call with gradients on, or any call of a frozen model."""

    def infer(self, model: FoundModel, forward: Callable[[], Any]) -> Any:
        """Carry out the forward of a frozen model, within such a call."""

    def before_step(self, optimizer: Optimizer, frame: FrameType, *, closure: bool) -> None:
        """One of a model's optimizers is about to step, in this frame."""

    def after_step(self, model: FoundModel, optimizers: Sequence[Optimizer]) -> None:
        """All of the model's optimizers have stepped."""

    def other_step(self, optimizer: Optimizer) -> None:
        """An optimizer has stepped that has the parameters of no model so far."""


class _ThreadState(threading.local):
    """Where a thread is."""

    in_module = False
    in_model = False


class Watcher:
    """Finds each large model at its first call. Unless that call trains it, it is *frozen*, until one does.

    The frozen model is then stopped, and a trained one is started. So a trained model's pipeline, and with it a
    checkpoint's history, begins with the training, whatever came before.
    """

    def __init__(self, listener: ModelListener, names: Sequence[str], say: Callable[[str], None]) -> None:
        """With `names`, only those modules are models."""
        self._listener, self._say = listener, functools.cache(say)
        self._names, self.found_names = list(dict.fromkeys(names)), list[str]()
        self._seeking = bool(names)
        """Whether a name has no model now, so that inner modules are looked at too."""
        self._models: dict[int, FoundModel] = {}
        """By the id of the module that the script calls."""
        self._labels: set[str] = set()
        self.expected = 0
        """How many trained models the script seems to have, once the first is found."""
        self._early: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """The modules from before the training."""
        self._copies: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """Those that were copied after it began, perhaps for a single step."""
        self._lock = threading.RLock()
        self._process, self._place, self._stack = os.getpid(), _ThreadState(), ExitStack()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._passed_over: weakref.WeakValueDictionary[tuple[int, bool], nn.Module] = weakref.WeakValueDictionary()
        """The modules that need no other look, by their id and by whether gradients are on."""
        self._parallelized: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """The modules that the script has parallelized itself."""
        self._seen: dict[str, None] = {}
        self._classes: set[type] = set()
        self._taken: ModuleScan | None = None

    def watching(self) -> AbstractContextManager[Any]:
        """A context in which the script is followed."""
        self._stack.enter_context(patches.together(self._patches()))
        return self._stack

    def _patches(self) -> Iterator[AbstractContextManager[Any]]:
        yield from placing_on_the_host()
        yield following_exporters()
        reason = "The script does not say which of its modules are models, nor when a step ends."
        yield patches.wrap(nn.Module, "__call__", self._on_call, "launch", reason)
        yield patches.wrap(nn.Module, "__init__", self._note_module, "launch", reason)
        yield patches.wrap(nn.Module, "__setstate__", self._note_copy, "launch", reason)
        yield patches.wrap(Optimizer, "add_param_group", self._note_optimizer, "launch", reason)
        for target, hook in {
            "modules' registration hooks": register_module_module_registration_hook(self._meet_parent),
            "optimizers' step hooks": register_optimizer_step_pre_hook(self._before_step),
            "optimizers' hooks after a step": register_optimizer_step_post_hook(self._after_step),
        }.items():
            yield patches.register(target, hook.remove, "launch", reason)

    def _on_call(self, plain: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._place.in_model or is_exporting() or os.getpid() != self._process:
            return plain(module, *args, **kwargs)
        if self._seeking or not self._place.in_module or id(module) in self._models:
            self._consider(unwrapped(module))
        if is_compiled(module) and self._model_of(unwrapped(module)):  # The workers run it as it was captured.
            module = unwrapped(module)
        return self._call(module, functools.partial(plain, module), args, kwargs)

    def _on_forward(self, model: FoundModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stand in front of a frozen model's forward, which a script may also call itself, and train through."""
        if is_exporting() or model.get() is None or os.getpid() != self._process:
            return forward(*args, **kwargs)
        if self._model_of(module := model.called) is not model:
            return forward(*args, **kwargs)
        if self._place.in_model or torch.compiler.is_compiling():
            return self._listener.infer(model, functools.partial(forward, *args, **kwargs))
        self._consider(module)
        own = functools.partial(self._on_forward, model, forward) if self._model_of(module) is model else module.forward
        return self._call(module, own, args, kwargs)

    def _note_module(self, plain: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        plain(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            self._modules[id(module)] = module

    def _note_copy(self, plain: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        self._note_module(plain, module, *args, **kwargs)
        if self.expected and not torch.compiler.is_compiling():
            self._copies[id(module)] = module

    def _note_optimizer(self, plain: Any, optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        plain(optimizer, param_group)
        self._optimizers[id(optimizer)] = optimizer
        self._passed_over.clear()

    def optimizers(self) -> list[Optimizer]:
        """The script's optimizers, in the order of their making."""
        return [optimizer for optimizer in self._optimizers.values() if not is_rebuilt(optimizer)]

    def _optimizers_of(self, module: nn.Module) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers() if trains(optimizer, module)]

    def _living(self) -> dict[FoundModel, nn.Module]:
        """The models that the script still has, each with its module."""
        return {model: module for model in list(self._models.values()) if (module := model.get()) is not None}

    def _trained(self) -> list[nn.Module]:
        return [module for model, module in self._living().items() if not model.frozen]

    def _model_of(self, module: nn.Module) -> FoundModel | None:
        model = self._models.get(id(module))
        return model if model and model.get() is not None else None

    @property
    def missing(self) -> list[str]:
        """The names that no model has had so far."""
        return [name for name in self._names if name not in self.found_names]

    def why_no_model(self, missing: Sequence[str]) -> str:
        """Say why there is no model so far, or none for the `missing` names, and what to do."""
        if missing:
            known = f" It trained {', '.join(list(self._seen)[:8])}." if self._seen else ""
            return f"The script called no module named {missing[0]}.{known} Correct --model, or leave it out."
        return (
            "The script called no module that a torch.optim optimizer trains, and no other large one, or only small "
            "ones beside a larger. Name its model with --model NAME."
        )

    def _consider(self, module: nn.Module, *, whole_steps: bool = False) -> None:
        """Start a model for a module that is about to be called, if it is one."""
        model, grad = self._model_of(module), torch.is_grad_enabled()
        if (model and not (model.frozen and grad)) or (id(module), grad) in self._passed_over or torch.jit.is_tracing():
            return
        with self._lock, torch.inference_mode(False):
            if self._model_of(module) is not model:  # Another thread was first.
                return
            if id(module) not in self._modules:  # Its class has copied or loaded it in a way of its own.
                self._modules.update({id(each): each for each in module.modules()})
            if (whole := with_adapters(module)) is not module:
                self._taken = None
            optimizers = self._optimizers_of(whole)
            trainable = grad and any(parameter.requires_grad for parameter in whole.parameters())
            trained = trainable and bool(optimizers or (self._names and not self.optimizers()))
            if trained or not (model or (id(module), False) in self._passed_over):
                self._decide(whole, optimizers, trained=trained, whole_steps=whole_steps)
            self._passed_over[id(module), False] = module
            if grad and (trained or not optimizers):  # Otherwise it may be frozen for this call alone.
                self._passed_over[id(module), True] = module

    def _decide(self, whole: nn.Module, optimizers: list[Optimizer], *, trained: bool, whole_steps: bool) -> None:
        module = called_module(whole)
        if trained and not self._place.in_module:
            self._seen[type(module).__name__] = None
        if not trained and not choice.may_be_frozen(whole):
            return
        if (replaced := self._to_replace(whole, optimizers, trained=trained)) is None:
            return
        name = self._name_of(module, replaced) if self._names else None
        is_a_model = name is not None if self._names else self._is_large(whole, optimizers, trained=trained)
        earlier = self._model_of(module)
        for model in replaced if is_a_model else [earlier] if earlier and not self._names else ():
            self._models.pop(id(model.called))
            model.unwrap_forward()
            self._listener.stop(model)
        if is_a_model:
            label = earlier.label if earlier else self._new_label(module)
            self._start(FoundModel(whole, label, name, frozen=not trained, whole_steps=whole_steps), optimizers)

    def _to_replace(self, whole: nn.Module, optimizers: list[Optimizer], *, trained: bool) -> list[FoundModel] | None:
        """The frozen models that must stop if a module is to be a model. None if it cannot be one."""
        living = self._living()
        if any(model not in living.values() for model in pipelines_in(whole)):
            self._parallelized[id(whole)] = whole
            self._listener.note_own_pipeline()
            return None
        within = set(map(id, whole.modules()))
        found = [model for model, module in living.items() if choice.overlap(whole, module)]
        if not all(model.frozen and (trained or id(model.called) in within) for model in found):
            return None
        # An optimizer of two pipelines steps in the script's process, which a model that only computes is not worth.
        sharing = [m for m, module in living.items() if m not in found and any(trains(o, module) for o in optimizers)]
        if self._names:
            return found
        if trained:
            return found + [model for model in sharing if model.frozen]
        return None if any(not model.frozen for model in sharing) else found

    def _name_of(self, module: nn.Module, replaced: list[FoundModel]) -> str | None:
        """The name that `--model` has for a module. It is free again once the model that had it is gone."""
        if not choice.size(module) and not self._seeking:
            return None
        census = self._census()
        taken = {model.name for model in self._living() if model not in replaced}
        self._seeking = not taken.issuperset(self._names) and not replaced
        return choice.named(module, census, [name for name in self._names if name not in taken])

    def _is_large(self, whole: nn.Module, optimizers: list[Optimizer], *, trained: bool) -> bool:
        if trained or (optimizers and any(parameter.requires_grad for parameter in whole.parameters())):
            census = self._census()
            if not (any(each is whole for each in census.modules) and choice.is_large(whole, census, self._trained())):
                return False
            if trained and (note := choice.left_behind(whole, census)):
                self._say(note)
            return trained or not choice.is_a_layer(whole, census)
        if id(called := called_module(whole)) in self._copies:
            return False
        if id(called) in self._early and self._trained():
            return choice.is_large_beside(whole, self._trained(), self._census)
        return choice.is_large_alone(whole, self._census)

    def _new_label(self, module: nn.Module) -> str:
        label = self._census().label(module)
        self._labels.add(label := f"{label}-{len(self._labels) + 1}" if label in self._labels else label)
        return label

    def _start(self, model: FoundModel, optimizers: list[Optimizer]) -> None:
        census, module = self._census(), model.called
        model.holders.update({id(each): each for each in census.holders(module)})
        if not (model.frozen or self.expected):
            self._early.update({id(each): each for each in census.everything})
            others = [] if self._names else census.rivals(model.module)
            self.expected = 1 + sum(choice.is_large(each, census, [model.module]) for each in others)
            self._passed_over.clear()  # A small teacher is large enough beside a small student.
        if model.whole_steps:
            model.wrap_forward(functools.partial(training_step.run_forward_or_step, module))
        self._listener.start(model, optimizers)
        if model.frozen:
            model.wrap_forward(functools.partial(self._on_forward, model))
        self._stack.callback(model.unwrap_forward)
        self._models[id(module)], self._taken = model, None
        self.found_names += [model.name] if model.name else []
        self._seeking = not {each.name for each in self._living()}.issuperset(self._names)

    def _census(self) -> ModuleScan:
        """Within one outermost call, one census serves all modules."""
        if self._taken is None:
            self._taken = ModuleScan(self._modules, self.optimizers)
        return self._taken

    def _call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        place, nested, model = self._place, self._place.in_module, self._model_of(module)
        if nested and model is None:
            return run(*args, **kwargs)
        in_model, place.in_module, place.in_model = place.in_model, True, model is not None
        try:
            placed = functools.partial(run, *args, **kwargs)
            if model is None:
                return placed()
            # A step may call the children outside the forward, and so outside its autocast.
            with nullcontext() if model.whole_steps else autocast_of(module):
                heard = torch.is_grad_enabled() or model.frozen
                return self._listener.call(model, placed, (args, kwargs)) if heard else placed()
        finally:
            place.in_module, place.in_model = nested, in_model
            if not nested:
                self._taken = None

    def _meet_parent(self, parent: nn.Module, *_: object) -> None:
        """Step in front of the `training_step` of a module's class."""
        owner = next((base for base in type(parent).__mro__ if "training_step" in vars(base)), None)
        if owner is None or owner in self._classes or not inspect.isfunction(vars(owner)["training_step"]):
            return
        self._classes.add(owner)

        def watched(step: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            free = not self._place.in_module and os.getpid() == self._process
            if free and not self._trained() and training_step.runs_whole(module, step, args, kwargs):
                self._consider(module, whole_steps=True)
                self._taken = None
            model = self._model_of(module)
            if free and model and model.whole_steps and training_step.only_computes(step):
                return self._call(module, functools.partial(training_step.call_step, module, step), args, kwargs)
            return step(module, *args, **kwargs)

        reason = "A step that calls the model's children is to be one call of the model."
        self._stack.enter_context(patches.wrap(owner, "training_step", watched, "launch", reason))

    def _is_the_scripts(self, optimizer: Optimizer, frame: FrameType) -> bool:
        """Whether the script itself takes the step in this frame, and not a subclass, a wrapper or the pipeline."""
        outer = frame.f_back
        while outer is not None and outer.f_code is not frame.f_code:
            outer = outer.f_back
        return outer is None and not is_rebuilt(optimizer) and os.getpid() == self._process

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_the_scripts(optimizer, frame := sys._getframe(1)):
            return
        if id(optimizer) not in self._optimizers:  # One that was copied or loaded whole ran no constructor.
            self._optimizers[id(optimizer)] = optimizer
            self._passed_over.clear()
        if self._models_of(optimizer):
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            self._listener.before_step(optimizer, frame, closure=closure is not None)

    def _models_of(self, optimizer: Optimizer) -> list[FoundModel]:
        own = [(model, module) for model, module in self._living().items() if trains(optimizer, module)]
        return [m for m, module in own if not m.frozen or any(p.grad is not None for p in module.parameters())]

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if os.getpid() != self._process:
            self._say(
                "Warning: a forked process trains without the cluster. Start it with `subprocess`, or under "
                '`multiprocessing.set_start_method("spawn")`.'
            )
        if not self._is_the_scripts(optimizer, sys._getframe(1)):
            return
        if not (models := self._models_of(optimizer)) and not any(
            trains(optimizer, each) for each in self._parallelized.values()
        ):
            self._listener.other_step(optimizer)
        for model in models:
            self._count_step(model, optimizer)

    def _count_step(self, model: FoundModel, optimizer: Optimizer) -> None:
        own = self._optimizers_of(model.module)
        if id(optimizer) in model.stepped:  # The others have missed their turn, and are not waited for again.
            model.idle = set(map(id, own)) - model.stepped
        model.stepped.add(id(optimizer))
        model.idle.discard(id(optimizer))
        waited_for = [each for each in own if id(each) not in model.stepped | model.idle]
        done = {id(p) for each in own if waited_for and id(each) in model.stepped for p in parameters_of(each)}
        if all(id(p) in done or p.grad is None for each in waited_for for p in parameters_of(each)):
            model.stepped.clear()
            self._listener.after_step(model, own)
