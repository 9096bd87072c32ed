"""A binding must reach the very overload that it stands for, with the same arguments."""

import pytest
import torch

from planner.program.bindings import OWNERS, quickest
from planner.program.graph import Node
from planner.program.operators import resolve
from planner.program.torch_internals import TorchDispatchMode, schema

X = torch.ones(2, 3).t()
EXAMPLES = {
    "Tensor": X,
    "List[Tensor]": [X, X],
    "int": 1,
    "List[int]": [1, 1],
    "float": 0.5,
    "number": 2,
    "bool": True,
    "str": "tanh",
}
ENUMS = {"dtype": torch.float64, "memory_format": torch.contiguous_format}


class DispatchedError(Exception):
    pass


class FirstOperator(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        raise DispatchedError(func, repr(args), kwargs)


def dispatched(function, args, kwargs):
    with torch.inference_mode(), pytest.raises(DispatchedError) as raised, FirstOperator():
        function(*args, **kwargs)
    return raised.value.args


def example(argument):
    kind = str(argument.type)
    return ENUMS.get(argument.name) or EXAMPLES[kind[len("Optional[") : -1] if kind.startswith("Optional") else kind]


@pytest.mark.parametrize("op", OWNERS)
def test_a_binding_reaches_its_overload_with_any_number_of_arguments(op):
    operator = resolve(Node(name="node", op=op))
    arguments = schema(operator).arguments
    positional = [each for each in arguments if not each.kwarg_only]
    keywords = {each.name: example(each) for each in arguments if each.kwarg_only}
    for count in range(sum(not each.has_default_value() for each in positional), len(positional) + 1):
        args = list(map(example, positional[:count]))
        assert quickest(op, operator, args, {}) is not operator
        for kwargs in ({}, keywords):
            binding = quickest(op, operator, args, kwargs)
            assert dispatched(binding, args, kwargs) == dispatched(operator, args, kwargs)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
@pytest.mark.parametrize("args", [(X.long(), 2.5), (3, X.half()), (X.bfloat16(), 1e-3), (3, 2)])
def test_numbers_in_the_place_of_tensors_give_the_same(name, args):
    operator = resolve(node := Node(name="node", op=f"aten.{name}.Tensor"))
    torch.testing.assert_close(quickest(node.op, operator, args, {})(*args), operator(*args), rtol=0, atol=0)


def test_a_function_that_a_script_has_replaced_is_not_called(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *args: None)
    assert quickest("aten.linear.default", torch.ops.aten.linear.default, [X, X], {}) is torch.ops.aten.linear.default
