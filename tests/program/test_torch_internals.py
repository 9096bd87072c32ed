"""What planner reads of torch's private state is right, and a capture stops when any of it is gone."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from planner import CaptureError
from planner.capture.call import call_of
from planner.capture.capture import capture
from planner.program import torch_internals
from tests.support.tiny import Custom, numbers


def test_this_torch_has_all_that_is_needed():
    state = torch.get_rng_state()
    assert torch_internals.missing() == []
    with torch.inference_mode():
        assert torch_internals.missing() == []
    assert torch.equal(torch.get_rng_state(), state)


def without_attribute(cls, name):
    def remove(monkeypatch):
        original = cls.__init__

        def init(self, *args, **kwargs):
            original(self, *args, **kwargs)
            vars(self).pop(name)

        monkeypatch.setattr(cls, "__init__", init)

    return remove


def without_forward_cls(monkeypatch):
    meta = type(torch.autograd.Function)
    original = meta.__init__

    def init(cls, *args):
        original(cls, *args)
        del cls._backward_cls._forward_cls

    monkeypatch.setattr(meta, "__init__", init)


REMOVALS = {
    "_forward_cls": without_forward_cls,
    "_storage_Use_Count": lambda patch: patch.delattr(torch._C, "_storage_Use_Count"),
    "_use_count": lambda patch: patch.setattr(torch.Tensor, "_use_count", lambda self: 1),
    "_global_backward_hooks": lambda patch: patch.delattr(nn.modules.module, "_global_backward_hooks"),
    "_optimizer_step_pre_hooks": without_attribute(torch.optim.Optimizer, "_optimizer_step_pre_hooks"),
    **{name: without_attribute(nn.Module, name) for name in torch_internals.MODULE_HOOKS},
}


@pytest.mark.parametrize("name", REMOVALS)
def test_a_capture_names_what_is_gone(name, monkeypatch):
    model = Custom(lambda m, x: m.chain(x))
    REMOVALS[name](monkeypatch)
    with pytest.raises(CaptureError, match=f"{name}.*Upgrade planner"):
        capture(call_of(model, model.forward, (numbers(6, 4),), {}))


def test_users_of_a_tensor_are_counted():
    weight = nn.Parameter(torch.ones(3))
    assert (torch_internals.storage_users(weight), torch_internals.in_graph(weight)) == (1, False)
    alias = weight.data
    assert (torch_internals.storage_users(weight), torch_internals.in_graph(weight)) == (2, False)
    loss = weight.sum()
    assert torch_internals.in_graph(weight)
    del alias, loss
    assert (torch_internals.storage_users(weight), torch_internals.in_graph(weight)) == (1, False)
    assert torch_internals.view_base(weight[1:]) is weight


def test_tables_are_the_live_ones():
    module = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(module.parameters())
    tables = [*torch_internals.own_tensors(module), torch_internals.unsaved_buffers(module)]
    tables += torch_internals.step_hooks(optimizer)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    optimizer.register_step_post_hook(lambda *_: None)
    assert [len(table) for table in tables] == [2, 1, 1, 0, 1]


INTERNALS = Path(torch_internals.__file__)
PRIVATE = re.compile(r"_(?!_\w+__$)\w+")
KNOWN_PRIVATE = {
    *torch_internals.MODULE_HOOKS,
    *torch_internals.MODULE_MEMBERS,
    *filter(PRIVATE.fullmatch, (getattr(node, "attr", "") for node in ast.walk(ast.parse(INTERNALS.read_text())))),
}
"""These give torch away even on an object whose type the source does not tell."""


def private_uses(source):
    nodes = list(ast.walk(ast.parse(source)))
    roots, paths = set(), []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if path.split(".")[0] == "torch":
                roots.add(alias.asname or alias.name.split(".")[0])
                paths.append(path)
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            owner, name = ast.unparse(node.args[0]), str(getattr(node.args[1], "value", ""))
        else:
            if isinstance(node, ast.Constant) and re.fullmatch(r"torch(\.\w+)+", str(node.value)):
                paths.append(node.value)
            continue
        if owner.split(".")[0] in roots or (name in KNOWN_PRIVATE and owner != "self"):
            paths.append(f"{owner}.{name}")
    return [path for path in paths if any(map(PRIVATE.fullmatch, path.split(".")))]


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch import _C",
        "import torch; torch._C.Graph",
        "import torch.distributed as dist; dist.ProcessGroupGloo._Other()",
        "from torch import nn; getattr(nn.Module, '_other')",
        "importlib.import_module('torch._subclasses')",
        "tensor._version",
    ],
)
def test_the_scan_sees_a_private_use(source):
    assert private_uses(source)


def test_no_other_file_uses_what_is_private_to_torch():
    files = set(INTERNALS.parents[1].rglob("*.py")) - {INTERNALS}
    assert files
    assert {str(file): uses for file in files if (uses := private_uses(file.read_text(encoding="utf-8")))} == {}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_no_trial_depends_on_the_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        assert torch_internals.missing() == []
    finally:
        torch.set_default_dtype(torch.float32)
