"""The registry of patches."""

import itertools
import json
import re
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest

from planner import patches


def tagging(tag):
    return lambda plain, *args: plain(*args) + tag


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_patches_on_one_function_are_undone_in_any_order(order):
    owner = types.SimpleNamespace(function=(plain := lambda: ""))
    made = {tag: patches.wrap(owner, "function", tagging(tag), "pipeline", "A test.") for tag in "abc"}
    for tag in order:
        assert owner.function() == "".join(made)
        made.pop(tag).undo()
    assert owner.function is plain


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_equal_values_in_a_new_attribute_are_undone_in_any_order(order):
    owner = types.SimpleNamespace()
    made = [patches.replace(owner, "flag", False, "thread", "A test.") for _ in order]
    for index in order:
        assert owner.flag is False
        made[index].undo()
    assert not vars(owner)


def test_a_strangers_patch_on_top_stays_and_no_longer_reaches_ours():
    owner = types.SimpleNamespace(function=lambda: "")
    with patches.wrap(owner, "function", tagging("ours"), "launch", "A test.") as patch:
        assert patch in patches.active()
        ours = owner.function
        owner.function = lambda: ours() + "theirs"
    assert owner.function() == "theirs"
    assert patch not in patches.active()


def test_inherited_methods_and_class_methods_are_wrapped():
    class Base:
        def method(self):
            return "method"

        @classmethod
        def maker(cls):
            return cls.__name__

    class Derived(Base): ...

    with patches.together(patches.wrap(Derived, n, tagging("!"), "launch", "A test.") for n in ("method", "maker")):
        assert (Derived().method(), Derived.maker(), Base.maker()) == ("method!", "Derived!", "Base")
    assert not {"method", "maker"} & vars(Derived).keys()


def test_other_threads_do_not_see_a_threads_patch():
    owner, seen = types.SimpleNamespace(function=lambda: ""), []
    with patches.wrap(owner, "function", tagging("mine"), "thread", "A test."):
        (thread := threading.Thread(target=lambda: seen.append(owner.function()))).start()
        thread.join()
        assert [owner.function(), *seen] == ["mine", ""]


def test_shared_patches_last_until_the_last_hold_is_released_or_dropped():
    owner = types.SimpleNamespace(function=lambda: "")

    @patches.Shared
    def shared():
        yield patches.wrap(owner, "function", tagging("once"), "tensors", "A test.")

    first, second = shared(), shared()
    first.release()
    first.release()
    assert owner.function() == "once"
    del second
    assert owner.function() == ""


def test_the_source_patches_only_through_the_registry_and_reads_neither_heap_nor_reference_counts():
    banned = re.compile(r"unittest|\bmock\.|gc\.get_(objects|referrers)|getrefcount")
    assert not [path for path in Path(patches.__file__).parent.rglob("*.py") if banned.search(path.read_text())]


LEFT_AS_FOUND = """
import gc, importlib, json, pkgutil, sys, types
import safetensors.torch, torch, torch._dynamo, torch.export._trace
from torch import nn

def state():
    owners = [torch, torch._C, torch.Tensor, torch.autograd, torch.autograd.Function, torch.autocast, nn.Module]
    owners += [torch.optim.Optimizer, torch.serialization, torch.utils.dlpack, safetensors.torch, __builtins__]
    found = {(o.__name__, k): v for o in owners for k, v in vars(o).items() if not isinstance(v, types.ModuleType)}
    operators = ("aten::_has_compatible_shallow_copy_type", "aten::copy_", "aten::detach")
    steps = sys.modules["torch.optim.optimizer"]
    tables = sys.meta_path, torch.serialization._package_registry, steps._global_optimizer_pre_hooks
    functions = {k: v for k, v in found.items() if callable(v)}
    return functions, [*map(torch._C._dispatch_dump, operators)], [*map(len, tables)]

model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
optimizer = torch.optim.AdamW(model.parameters())
torch.export.export(model, (torch.ones(4, 2),))  # torch changes itself at first use.
before = state()
import planner
from planner import patches
for found in pkgutil.walk_packages(planner.__path__, "planner."):
    if not found.name.endswith(("__main__", "_template")):
        importlib.import_module(found.name)
assert state() == before and not patches.active()

with planner.parallelize(model, optimizer, json.loads(sys.argv[1])) as pipe:
    (loss := model(torch.ones(4, 2)).sum()).backward()
    optimizer.step()
    assert state() != before and all(patch.reason for patch in patches.active())
    shown = sys.modules["planner.frontend.tensors.host_backed"].show(torch.ones(1), torch.device("cuda", 0))
assert {patch.scope for patch in patches.active()} == {"tensors"}
del pipe, loss, shown
gc.collect()
assert not patches.active(), patches.active()
assert state() == before
"""


def test_torch_is_as_it_was_after_the_import_and_after_the_last_pipeline(cluster):
    command = [sys.executable, "-c", LEFT_AS_FOUND, json.dumps(cluster(1, kind="test"), default=str)]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert ran.returncode == 0, ran.stderr
    assert "Exception ignored" not in ran.stderr
