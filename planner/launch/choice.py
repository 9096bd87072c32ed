"""Tells which of a script's modules are the models that it trains, and the frozen ones beside them."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from planner.errors import ConfigError
from planner.frontend.frames import variables_of
from planner.frontend.optimizers.stepping import parameters_of

_LARGE = 0.1
"""A module with a smaller share of the largest trained model's parameters is a helper, and stays in the script."""
_COMPARABLE = 0.25
"""The share that it needs where both have one optimizer, which then steps in the script's process."""
_WORTH_A_CLUSTER = 10**6
"""The parameters from which a module that nothing trains is a model, with no trained one to compare it to."""
MOST = 0.9
"""A part with this share of the parameters is as good as the whole."""
_NOT_THE_SCRIPTS = (f"{Path(__file__).parents[1]}/", str(Path(nn.__file__).parents[1]))


def size(module: nn.Module, among: Collection[int] | None = None) -> int:
    """The number of a module's parameters, frozen ones included; or of those whose id is `among` these."""
    own = (p for p in module.parameters() if among is None or id(p) in among)
    return sum(p.numel() for p in own if not isinstance(p, nn.UninitializedParameter))


def trains(optimizer: Optimizer, module: nn.Module) -> bool:
    """Whether an optimizer has one of a module's parameters."""
    return not set(map(id, parameters_of(optimizer))).isdisjoint(map(id, module.parameters()))


def overlap(one: nn.Module, other: nn.Module) -> bool:
    """Whether two modules have a parameter or a buffer in common."""
    own, others = ({*map(id, each.parameters()), *map(id, each.buffers())} for each in (one, other))
    return not own.isdisjoint(others)


def is_compiled(module: nn.Module) -> bool:
    """Whether this is the wrapper that `torch.compile` returns."""
    return type(module).__name__ == "OptimizedModule"


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and `DataParallel`."""
    while is_compiled(module) or isinstance(module, nn.DataParallel):
        module = next(module.children())
    return module


class ModuleScan:
    """The modules of this moment, and those of them that are trained."""

    def __init__(self, made: Mapping[int, nn.Module], optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        """`made` refers weakly to the script's modules."""
        gc.collect()  # One that the script has dropped must not count by chance.
        self.optimizers = optimizers()
        self._stepped = {id(p) for optimizer in self.optimizers for p in parameters_of(optimizer)}
        self.everything = [each for each in made.values() if "training" in vars(each) and unwrapped(each) is each]
        self.modules = [module for module in self.everything if self._trained(module)]

    def _trained(self, module: nn.Module) -> set[int]:
        """The ids of its parameters that an optimizer has; or, while there is none, of all that need gradients."""
        return {id(p) for p in module.parameters() if p.requires_grad and (id(p) in self._stepped or not self._stepped)}

    def holders(self, module: nn.Module) -> list[nn.Module]:
        """The modules that have this one inside."""
        return [each for each in self.everything if each is not module and _among(module, each.modules())]

    def rivals(self, module: nn.Module) -> list[nn.Module]:
        """The outermost modules beside this one that are trained too and could be called, the largest first."""
        own, related = self._trained(module), set(map(id, [*module.modules(), *self.holders(module)]))
        others = [each for each in self.modules if id(each) not in related and not self._trained(each) <= own]
        others = [each for each in others if not isinstance(each, (nn.ParameterList, nn.ParameterDict))]
        others = [each for each in others if type(each).forward is not nn.Module.forward]
        inner = {id(part) for each in others for part in each.modules() if part is not each}
        return sorted((each for each in others if id(each) not in inner), key=size, reverse=True)

    def names(self, module: nn.Module) -> list[str]:
        """What `--model` may call a module: its class, its paths in other modules, and the script's variables."""
        names = [type(module).__name__]
        names += [path for each in self.holders(module) for path, part in each.named_modules() if part is module]
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if not frame.f_code.co_filename.startswith(_NOT_THE_SCRIPTS):
                names += [
                    name
                    for name, value in variables_of(frame)
                    if name != "self" and issubclass(type(value), nn.Module) and unwrapped(value) is module
                ]
        return list(dict.fromkeys(names))

    def label(self, module: nn.Module) -> str:
        """A name for `--model` that fits this module alone, if it has one."""
        kind, *others = self.names(module)
        shared = any(type(each).__name__ == kind and not _among(each, module.modules()) for each in self.everything)
        return others[0] if shared and others else kind


def _among(module: nn.Module, modules: Iterable[nn.Module]) -> bool:
    return any(module is each for each in modules)


def named(module: nn.Module, census: ModuleScan, names: Sequence[str]) -> str | None:
    """The one of `--model`'s names that means this module, if any. Raises where that fits several."""
    own = census.names(module)
    name = next((name for name in names if name in own), None)
    if name is not None and _among(module, census.modules):
        twins = [each for each in census.modules if type(each).__name__ == name and not _among(each, module.modules())]
        if twins := twins + [each for each in census.rivals(module) if name in census.names(each)[1:]]:
            listed = ", ".join(f"{census.label(each)} ({size(each):,} parameters)" for each in [module, *twins][:6])
            raise ConfigError(
                f"--model {name} fits several models: {listed}. Name each by its attribute or its variable, as in "
                f"--model {census.label(module)}. The others then train in this process."
            )
    return name


def is_large(module: nn.Module, census: ModuleScan, running: Sequence[nn.Module]) -> bool:
    """Whether a trained module is a model in its own right. `running` are those that were found before."""
    holders = census.holders(module)
    for rival in census.rivals(module):
        one_optimizer = any(trains(each, module) and trains(each, rival) for each in census.optimizers)
        if one_optimizer and any(_among(rival, holder.modules()) for holder in holders):  # Parts of one model.
            if size(rival) > size(module) or _among(rival, running):
                return False
        elif size(module) < (_COMPARABLE if one_optimizer else _LARGE) * size(rival):
            return False
    return True


def may_be_frozen(module: nn.Module) -> bool:
    """Whether a call that does not train a module could make a model of it. A lazy one's first call only shapes it."""
    lazy = any(map(nn.parameter.is_lazy, module.parameters()))
    return bool(size(module)) and not (lazy or isinstance(module, torch.jit.ScriptModule))


def is_a_layer(module: nn.Module, census: ModuleScan) -> bool:
    """Whether a module is but a small part of another."""
    return any(size(module) < _COMPARABLE * size(holder) for holder in census.holders(module))


def is_large_beside(frozen: nn.Module, others: Sequence[nn.Module], census: Callable[[], ModuleScan]) -> bool:
    """Whether a module that no optimizer has is a model in its own right, and not a helper or a layer of one."""
    return size(frozen) >= _LARGE * max(map(size, others)) and not is_a_layer(frozen, census())


def is_large_alone(frozen: nn.Module, census: Callable[[], ModuleScan]) -> bool:
    """The same, beside all modules of the script. It must be large in itself too, or a library's pretrained model."""
    if size(frozen) < _WORTH_A_CLUSTER and not hasattr(type(frozen), "save_pretrained"):
        return False
    return is_large_beside(frozen, [frozen, *census().everything], census)


def left_behind(module: nn.Module, census: ModuleScan) -> str | None:
    """Words for the user, if the module is but one part of what its optimizers train."""
    whole = max([module, *census.holders(module)], key=size)
    stepped = {id(p) for each in census.optimizers if trains(each, module) for p in parameters_of(each)}
    stepped -= set(map(id, module.parameters()))
    share = size(module) / (size(module) + size(whole, stepped))
    if share >= MOST:
        return None
    return (
        f"The script calls the parts of {type(whole).__name__} one by one, so only the largest is parallelized: "
        f"{census.label(module)}, with {share:.0%} of the parameters. The rest trains in this process. To pick another "
        "part, pass --model NAME; to have all, put them in one `forward` and call `model(...)`."
    )
