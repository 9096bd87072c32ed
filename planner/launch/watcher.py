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
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from planner import patches
from planner.frontend.optimizers.stepping import parameters_of
from planner.launch import choice, training_step
from planner.launch.choice import ModuleScan, is_compiled, trains, unwrapped
from planner.launch.placement import autocast_of, placing_on_the_host
from planner.program.optimizers import is_rebuilt


@dataclass(eq=False)
class FoundModel:
    """A module that was found to be worth parallelizing."""

    module: nn.Module
    label: str
    """No other model of the script has it."""
    frozen: bool
    """No optimizer had its parameters when it was found."""
    whole_steps: bool = False
    stepped: set[int] = field(default_factory=set)
    """The ids of its optimizers that have taken their part of this step."""
    idle: set[int] = field(default_factory=set)


class ModelListener(Protocol):
    """What is done with a script's models. The first is one that it trains."""

    def start(self, model: FoundModel, optimizers: Sequence[Optimizer]) -> None:
        """A model is about to be called: for training for the first time, unless it is frozen."""

    def call(self, model: FoundModel, run: Callable[[], Any], arguments: Any) -> Any:
        """Carry out a call with gradients on, or any call of a frozen model."""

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
    """Finds each trained model at its first call with gradients on, and each frozen one at its first call after that.

    Earlier calls run as they would without planner.
    """

    def __init__(self, listener: ModelListener, names: Sequence[str], say: Callable[[str], None]) -> None:
        """With `names`, only those modules are models."""
        self._listener, self._named, self._say = listener, bool(names), functools.cache(say)
        self.missing = list(dict.fromkeys(names))
        """The names that no model has had so far."""
        self.models: dict[int, FoundModel] = {}
        """The models found so far, by the id of the module."""
        self.expected = 0
        """How many trained models the script seems to have, once the first is found."""
        self._early: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """The modules from before the training. A frozen one that is made later may be a copy for a single step."""
        self._process, self._place, self._stack = os.getpid(), _ThreadState(), ExitStack()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._passed_over: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._seen: dict[str, None] = {}
        self._classes: set[type] = set()
        self._taken: ModuleScan | None = None

    def watching(self) -> AbstractContextManager[Any]:
        """A context in which the script is followed."""
        self._stack.enter_context(patches.together(self._patches()))
        return self._stack

    def _patches(self) -> Iterator[AbstractContextManager[Any]]:
        yield from placing_on_the_host()
        reason = "The script does not say which of its modules are models, nor when a step ends."
        yield patches.wrap(nn.Module, "__call__", self._on_call, "launch", reason)
        for name in ("__init__", "__setstate__"):
            yield patches.wrap(nn.Module, name, self._note_module, "launch", reason)
        yield patches.wrap(Optimizer, "add_param_group", self._note_optimizer, "launch", reason)
        for target, hook in {
            "modules' registration hooks": register_module_module_registration_hook(self._meet_parent),
            "optimizers' step hooks": register_optimizer_step_pre_hook(self._before_step),
            "optimizers' hooks after a step": register_optimizer_step_post_hook(self._after_step),
        }.items():
            yield patches.register(target, hook.remove, "launch", reason)

    def _on_call(self, plain: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._place.in_model or os.getpid() != self._process:
            return plain(module, *args, **kwargs)
        if self.missing or not (self._named or self._place.in_module):
            self._consider(unwrapped(module))
        if is_compiled(module) and id(unwrapped(module)) in self.models:  # The workers run it as it was captured.
            module = unwrapped(module)
        return self._call(module, functools.partial(plain, module), args, kwargs)

    def _note_module(self, plain: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        plain(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            self._modules[id(module)] = module

    def _note_optimizer(self, plain: Any, optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        plain(optimizer, param_group)
        self._optimizers[id(optimizer)] = optimizer
        self._passed_over.clear()

    def optimizers(self) -> list[Optimizer]:
        """The script's optimizers, in the order of their making."""
        return [optimizer for optimizer in self._optimizers.values() if not is_rebuilt(optimizer)]

    def _optimizers_of(self, module: nn.Module) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers() if trains(optimizer, module)]

    def why_no_model(self) -> str:
        """Say why there is no model so far, or none for a name, and what to do."""
        if self.missing:
            known = f" It trained {', '.join(list(self._seen)[:8])}." if self._seen else ""
            return f"The script trained no module called {self.missing[0]}.{known} Correct --model, or leave it out."
        return (
            "The script called no module with gradients on while a torch.optim optimizer had its parameters, or only "
            "small ones beside a larger. If it trains one all the same, name that with --model NAME."
        )

    def _consider(self, module: nn.Module, *, whole_steps: bool = False) -> None:
        if id(module) in self.models or id(module) in self._passed_over:
            return
        if id(module) not in self._modules:  # Its class has copied or loaded it in a way of its own.
            self._modules.update({id(each): each for each in module.modules()})
        optimizers = self._optimizers_of(module)
        trainable = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())
        trained = trainable and bool(optimizers or (self._named and not self.optimizers()))
        if not trained and (optimizers or id(module) not in self._early):
            return
        if trained and not self._place.in_module:
            self._seen[type(module).__name__] = None
        if not self._is_a_model(module, trained=trained):
            self._passed_over[id(module)] = module
            return
        census = self._census()
        if not self.models:
            self._early.update({id(each): each for each in census.everything if not isinstance(each, ScriptModule)})
            others = [] if self._named else census.rivals(module)
            self.expected = 1 + sum(choice.is_large(each, census, [module]) for each in others)
        if whole_steps:
            self._stack.callback(training_step.accept_steps(module).remove)
        label = census.label(module)
        if any(each.label == label for each in self.models.values()):
            label += f"-{len(self.models) + 1}"
        model = FoundModel(module, label, not trained, whole_steps)
        self._listener.start(model, optimizers)
        self.models[id(module)], self._taken = model, None

    def _is_a_model(self, module: nn.Module, *, trained: bool) -> bool:
        if not choice.size(module) and not trained:
            return False
        if any(choice.overlap(module, model.module) for model in self.models.values()):
            return False
        if self._named:
            if name := choice.named(module, self._census(), self.missing):
                self.missing.remove(name)
            return name is not None
        running = [model.module for model in self.models.values() if not model.frozen]
        if not trained:
            return choice.is_large_beside(module, running, self._census)
        census = self._census()
        if not (any(each is module for each in census.modules) and choice.is_large(module, census, running)):
            return False
        if note := choice.left_behind(module, census):
            self._say(note)
        return True

    def _census(self) -> ModuleScan:
        """Within one outermost call, one census serves all modules."""
        if self._taken is None:
            self._taken = ModuleScan(self._modules, self.optimizers)
        return self._taken

    def _call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        place, nested, model = self._place, self._place.in_module, self.models.get(id(module))
        if nested and model is None:
            return run(*args, **kwargs)
        place.in_module, place.in_model = True, model is not None
        try:
            placed = functools.partial(run, *args, **kwargs)
            if model is None:
                return placed()
            # A step may call the children outside the forward, and so outside its autocast.
            with nullcontext() if model.whole_steps else autocast_of(module):
                heard = torch.is_grad_enabled() or model.frozen
                return self._listener.call(model, placed, (args, kwargs)) if heard else placed()
        finally:
            place.in_module, place.in_model = nested, False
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
            if free and not self.models and training_step.runs_whole(module, step, args, kwargs):
                self._consider(module, whole_steps=True)
                self._taken = None
            model = self.models.get(id(module))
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
        self._optimizers[id(optimizer)] = optimizer  # One that was copied or loaded whole ran no constructor.
        if self._models_of(optimizer):
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            self._listener.before_step(optimizer, frame, closure=closure is not None)

    def _models_of(self, optimizer: Optimizer) -> list[FoundModel]:
        return [model for model in self.models.values() if trains(optimizer, model.module)]

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._is_the_scripts(optimizer, sys._getframe(1)):
            return
        if not (models := self._models_of(optimizer)):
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
