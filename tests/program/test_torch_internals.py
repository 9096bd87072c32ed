"""What planner reads of torch's private state is right, and a capture stops when any of it is gone."""

import pytest
import torch
from torch import nn

from planner import CaptureError
from planner.capture.capture import capture
from planner.capture.export import call_of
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
