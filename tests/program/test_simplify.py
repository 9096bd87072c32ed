"""A simplified stage against its graph, run operator by operator."""

import os
import random
import weakref

import pytest
import torch

from planner.program.graph import Graph, Node, ref
from planner.program.interpret import Draws, Interpreter, autocast, failed_node
from planner.program.model import Stage
from planner.program.tagged import encode

DEVICE = torch.device(os.environ.get("PLANNER_TEST_DEVICE", "cpu"))
END = 2**63 - 1


class Builder:
    """Writes a graph. A call gives the reference to its value."""

    def __init__(self):
        self.nodes, self.modes = [], {}

    def __call__(self, op, *args, **fields):
        op = op if "." in op else f"{op}.default"
        args = [encode(each, {}) if isinstance(each, torch.dtype) else each for each in args]
        self.nodes.append(Node(name=f"v{len(self.nodes)}", op=f"aten.{op}", args=args, **self.modes | fields))
        return ref(self.nodes[-1].name)

    def stage(self, *outputs, weights=()):
        graph = Graph(nodes=self.nodes, outputs=tuple(dict.fromkeys(each["ref"] for each in outputs)))
        return Stage(graph=graph, weights={name: name for name in weights if name in graph.inputs})

    def norm(self, x):
        mean = self("mean.dim", self("pow.Tensor_Scalar", x, 2), [-1], True)
        return self("mul.Tensor", x, self("rsqrt", self("add.Tensor", mean, 1e-6)))

    def rotated(self, x, table, dim=-1, half=2):
        first, second = self("slice.Tensor", x, dim, 0, half), self("slice.Tensor", x, dim, half, END)
        return self("mul.Tensor", self("cat", [self("neg", second), first], -1), table)

    def repeated(self, x, wide, flat):
        return self("reshape", self("expand", self("slice.Tensor", self("unsqueeze", x, 2), 3, 0, END), wide), flat)


def tensors(dtype=torch.float32, **shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).to(DEVICE, dtype) for name, shape in shapes.items()}


def observed(interpreter, values, precision):
    leaves = {name: value.clone().requires_grad_(value.is_floating_point()) for name, value in values.items()}
    with autocast(DEVICE, precision):
        outputs = interpreter.run(leaves, Draws(1, 0))
    if roots := [each for each in outputs.values() if each.requires_grad]:
        seeds = [torch.linspace(-1, 1, each.numel()).view(each.shape).to(each) for each in roots]
        torch.autograd.backward(roots, seeds)
    return outputs, {name: leaf.grad for name, leaf in leaves.items()}


def assert_same(stage, values, precision=None, **tolerances):
    """Compare outputs and gradients, and give the names of the functions that the simplified stage calls."""
    simplified = Interpreter(stage.graph, DEVICE, stage=stage)
    expected = observed(Interpreter(stage.graph, DEVICE), values, precision)
    torch.testing.assert_close(observed(simplified, values, precision), expected, **tolerances)
    return [getattr(step.function, "func", step.function).__name__ for step in simplified.steps(values)]


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float64, None), (torch.bfloat16, None), (torch.float32, "bfloat16")]
)
def test_a_decoder_is_fused_and_computes_the_same(dtype, precision):
    op, h, sin = Builder(), ref("x"), ref("sin")
    table = op("neg", sin)
    for _ in range(2):
        x = op("to.dtype", op.norm(h), dtype)
        q, k, v = (op("transpose.int", op("reshape", op("linear", x, ref(w)), [2, 5, -1, 4]), 1, 2) for w in "qkv")
        q, k = (op.rotated(each, op("unsqueeze", table, 1), 3) for each in (q, k))
        k, v = (op.repeated(each, [2, 2, 2, 5, 4], [2, 4, 5, 4]) for each in (k, v))
        mixed = op("reshape", op("transpose.int", op("scaled_dot_product_attention", q, k, v), 1, 2), [2, 5, 16])
        gated = op("mul.Tensor", op("silu", op("linear", mixed, ref("q"))), op("linear", mixed, ref("q"), ref("b")))
        h = op("add.Tensor", h, op("linear", op("dropout", gated, 0.0, True), ref("q")))
    values = tensors(dtype, x=[2, 5, 16], sin=[2, 5, 4], q=[16, 16], k=[8, 16], v=[8, 16], b=[16])
    values |= {name: values[name] / 8 for name in "qkv"}
    loose = {} if dtype == torch.float64 else {"rtol": 0.02, "atol": 0.05}
    called = assert_same(op.stage(h, weights="qkvb"), values, precision, **loose)
    counts = {"rotated_times": 4, "signed_table": 1, "_as_rows": 4, "_as_batch": 2, "dropout": 0}
    counts |= {"rms_normalized": 2} | ({"attend_in_groups": 2} if DEVICE.type == "cpu" else {})
    assert {name: called.count(name) for name in counts} == counts


@pytest.mark.parametrize(
    ("x", "table", "dim"),
    [([3, 6], [3, 6], -1), ([3, 4], [3, 1], 1), ([4, 2], [4], 0), ([3, 1], [3, 4], -1), ([3, 4], [], -1)],
)
def test_a_rotation_of_other_shapes_is_run_as_it_is_written(x, table, dim):
    op = Builder()
    assert "rotated_times" in assert_same(op.stage(op.rotated(ref("x"), ref("t"), dim)), tensors(x=x, t=table))


@pytest.mark.parametrize(
    ("key", "wide", "flat"),
    [
        ([1, 2, 5, 4], [2, 2, 2, 5, 4], [2, 4, 5, 4]),
        ([2, 2, 5, 4], [2, 2, 2, 5, 4], [2, 1, 20, 4]),
        ([2, 1, 5, 4], [2, 2, 2, 5, 4], [2, 4, 5, 4]),
        ([2, 2, 5, 4], [2, 2, 4, 5, 4], [2, 4, 10, 4]),
    ],
)
def test_attention_to_keys_that_are_repeated_otherwise_is_run_as_it_is_written(key, wide, flat):
    op = Builder()
    output = op("scaled_dot_product_attention", ref("q"), *(op.repeated(ref(name), wide, flat) for name in "kv"))
    assert_same(op.stage(output), tensors(q=[2, 4, 5, 4], k=key, v=key))


@pytest.mark.parametrize("precision", [None, "bfloat16"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_layers_share_a_mask_that_may_hide_a_whole_row(dtype, precision):
    op, h = Builder(), ref("q")
    for _ in range(2):
        keys = (op.repeated(op("neg", ref(name)), [2, 2, 2, 5, 4], [2, 4, 5, 4]) for name in "kv")
        h = op("scaled_dot_product_attention", h, *keys, op("detach", ref("m")) if dtype != torch.bool else ref("m"))
    mask = torch.ones(2, 1, 5, 5, device=DEVICE).tril(-1).to(dtype)
    values = tensors(q=[2, 4, 5, 4], k=[2, 2, 5, 4], v=[2, 2, 5, 4]) | {"m": mask}
    called = assert_same(op.stage(h), values, precision, **({"rtol": 0.02, "atol": 0.05} if precision else {}))
    assert called.count("SharedMask") == (DEVICE.type == "cpu") * (1 if dtype == torch.bool else 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.complex64])
@pytest.mark.parametrize("shape", [[], [0], [3, 37]])
def test_arithmetic_with_a_number_is_the_same_to_the_bit(dtype, shape):
    op, values = Builder(), {"x": (10 * tensors(x=shape)["x"]).to(dtype)}
    numbers = 0.1, -3.0, 1e-50, 1e30, 0.0, -0.0
    outputs = [op(f"{name}.Tensor", ref("x"), number) for name in ("add", "sub", "mul", "div") for number in numbers]
    if dtype.is_complex:
        outputs = [op("abs", each) for each in outputs]
    assert_same(op.stage(*outputs), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="A GPU has a kernel of its own.")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [[], [2, 0], [3, 37], [2, 3, 1000]])
def test_a_norm_is_the_same_to_the_bit_and_trains_after_inference(dtype, shape):
    op, values = Builder(), tensors(dtype, x=shape)
    stage = op.stage(op.norm(ref("x")))
    simplified = Interpreter(stage.graph, DEVICE, stage=stage)
    expected = observed(Interpreter(stage.graph, DEVICE), values, None)
    with torch.inference_mode():
        torch.testing.assert_close(simplified.run(values), expected[0], rtol=0, atol=0)
    torch.testing.assert_close(observed(simplified, values, None), expected)


@pytest.mark.parametrize("x", [[4], [3, 4], [2, 4, 4], [2, 0, 4], [2, 1, 4, 4]])
@pytest.mark.parametrize(("w", "b"), [([4, 4], [4]), ([4], None), ([4, 4], [1, 1]), ([1, 4], [1])])
def test_products_of_any_rank_give_the_same(x, w, b):
    op = Builder()
    if b == [1, 1] and len(x) == 1:
        b = None
    product = op("linear", ref("x"), ref("w"), b and ref("b"))
    output = op("neg", op("mul.Tensor", op("tanh", product), product))
    assert_same(op.stage(output, weights="wb"), tensors(x=x, w=w, b=b or []))


def random_stage(draw):
    """Runs that can be rewritten, among writes, views, regions and draws. Each value is of `[2, 3, 4]`."""
    op = Builder()
    values = [op("clone", ref("x")), op("tanh", ref("x"))]
    makers = [
        lambda x, y: op("linear", x, ref("w")),
        lambda x, y: op("linear", x, ref("w"), ref("b")),
        lambda x, y: op("add.Tensor", x, y),
        lambda x, y: op("mul.Tensor", x, 0.5),
        lambda x, y: op("mul.Tensor", x, ref("b")),
        lambda x, y: op("to.dtype", x, torch.float64),
        lambda x, y: op("reshape", x, [2, 3, 4]),
        lambda x, y: op("slice.Tensor", x, 1, 0, END),
        lambda x, y: op("select.int", op("unsqueeze", x, 0), 0, 0),
        lambda x, y: op("dropout", x, 0.5, False),
        lambda x, y: op("dropout", x, 0.5, True, draw=len(op.nodes)),
        lambda x, y: op("add.Tensor", x, op("add_.Tensor", op("detach", op("lift_fresh_copy", ref("c"))), 1)),
        lambda x, y: op("add.Tensor", x, op("detach", op("lift_fresh_copy", ref("c")))),
        lambda x, y: op("add_.Tensor", x, 1.0),
        lambda x, y: op.norm(x),
        op.rotated,
    ]
    for _ in range(draw.randint(3, 12)):
        op.modes = {"grad": draw.random() > 0.1}
        values.append(draw.choice(makers)(draw.choice(values[-3:]), draw.choice(values)))
    return op.stage(values[-1], *draw.sample(values, 1), weights="wb")


def test_random_graphs_with_writes_and_regions_give_the_same():
    values = tensors(torch.float64, x=[2, 3, 4], w=[4, 4], b=[4]) | {"c": torch.arange(4, device=DEVICE)}
    compared = 0
    for seed in range(400):
        stage = random_stage(random.Random(seed))
        try:
            observed(Interpreter(stage.graph, DEVICE), values, None)
        except RuntimeError:  # It overwrites what its own backward needs.
            continue
        assert_same(stage, values)
        compared += 1
    assert compared > 300


def test_each_value_is_freed_after_its_last_reader():
    op, seen, alive = Builder(), [], []
    first = op("exp", ref("x"))
    last = op("neg", op("cat", [op("sin", first), op("cos", first)]))
    stage = op.stage(last)

    def watched(function):
        def call(*args):
            alive.append([each() is not None for each in seen])
            seen.append(weakref.ref(result := function(*args)))
            return result

        return call

    functions = torch.exp, torch.sin, torch.cos, torch.cat, torch.neg
    operators = {node.name: watched(function) for node, function in zip(op.nodes, functions, strict=True)}
    Interpreter(stage.graph, DEVICE, stage=stage).run(tensors(x=[2]), operators=operators)
    assert alive == [[], [True], [True, True], [False, True, True], [False, False, False, True]]


def test_a_value_may_be_a_keyword_argument_of_a_replaced_operator():
    op = Builder()
    stage = op.stage(op("add.Tensor", ref("x"), ref("x"), kwargs={"alpha": ref("n")}))
    interpreter, values = Interpreter(stage.graph, DEVICE, stage=stage), {"x": torch.ones(()), "n": 3}
    assert [interpreter.run(values, operators=each)["v0"].item() for each in ({}, {"v0": torch.sub})] == [4, -2]


@pytest.mark.parametrize(("shapes", "name"), [({"w": [4, 5], "t": [4]}, "v0"), ({"w": [4, 4], "t": [5]}, "v5")])
def test_an_error_names_its_node(shapes, name):
    op = Builder()
    stage = op.stage(op("neg", op.rotated(op("linear", ref("x"), ref("w")), ref("t"))), weights="w")
    with pytest.raises(RuntimeError) as raised:
        Interpreter(stage.graph, DEVICE, stage=stage).run(tensors(x=[2, 3, 4], **shapes))
    assert failed_node(raised.value).name == name
