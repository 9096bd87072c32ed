"""From an exported `torch.fx` graph to a trace."""

from __future__ import annotations

import functools
import itertools
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx
from torch.export.graph_signature import InputKind

from planner.capture.call import ModuleCall, unlisted_tensors
from planner.capture.floats import with_true_floats
from planner.capture.functions.fold import FunctionMark, fold
from planner.capture.functions.intercept import ENTER, LEAVE
from planner.capture.layouts import memory_order, with_layout
from planner.capture.observer import Exported
from planner.capture.reentrant import RUNS_TWICE
from planner.capture.source import line_of
from planner.capture.trace import DATA_DEPENDENT, STATISTICS, Trace, Value
from planner.errors import CaptureError, ConfigError
from planner.program import operators, torch_internals
from planner.program.graph import FUNCTION, Node, encode_constant, ref, references
from planner.program.model import Guard, Interface
from planner.program.sizes import FUNCTIONS, Expression, symbols_in
from planner.program.tagged import torch_name

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NO_EFFECT = ("aten._assert_tensor_metadata", "aten.sym_constrain_range", "profiler.")
_FACTORIES = {"new_zeros": "zeros.default", "new_ones": "ones.default", "new_full": "full.default"}
_RATES = ("p", "dropout", "dropout_p")


def convert(exported: Exported, call: ModuleCall) -> Trace:
    """Make a trace of an exported call. Raise `CaptureError` for what a worker could not run."""
    return _Converter(exported, call).trace()


def _expression(expr: Any) -> Expression:
    expr = sympy.sympify(expr)
    if expr.is_Symbol:
        return expr.name if expr.name.startswith("s") else DATA_DEPENDENT
    if expr in (sympy.true, sympy.false):
        return bool(expr)
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    if type(expr).__name__ not in FUNCTIONS:
        raise CaptureError(
            f"The model computes `{expr}` from the sizes of its inputs, which a program cannot express. "
            "Apply `int()` to the size first."
        )
    return [type(expr).__name__, *map(_expression, expr.args)]


def _size(value: Any) -> Expression:
    return _expression(value.node.expr) if isinstance(value, _SYMBOLIC) else value


def _describe(example: Any, source: str = "") -> Value:
    if isinstance(example, torch.Tensor):
        if example.layout != torch.strided or example.is_nested or example.is_quantized:
            raise CaptureError(f"A sparse, nested or quantized tensor cannot travel ({source}). Use a dense one.")
        storages = frozenset([torch_internals.storage_id(example)])
        return Value(tuple(map(_size, example.shape)), example.dtype, storages, source=source)
    if isinstance(example, (list, tuple)):
        parts = tuple(_describe(item, source) for item in example if isinstance(item, torch.Tensor))
        return Value(storages=frozenset().union(*(part.storages for part in parts)), parts=parts, source=source)
    return Value(source=source)


def _guard_source(frame: Any) -> str:
    """The file and line of a guard. Without folders, since guards are stored in emitted programs."""
    return f"{Path(frame.filename).name}:{frame.lineno}" if isinstance(frame, traceback.FrameSummary) else ""


@functools.lru_cache(maxsize=4096)
def _written_arguments(operator: Any) -> list[str]:
    arguments = torch_internals.schema(operator).arguments
    return [item.name for item in arguments if item.alias_info and item.alias_info.is_write]


def _module(node: fx.Node) -> str:
    path = next(reversed((node.meta.get("nn_module_stack") or {"": ("",)}).values()))[0]
    return path.removeprefix("model").removeprefix(".")


class _Converter:
    def __init__(self, exported: Exported, call: ModuleCall) -> None:
        self.exported, self.call = exported, call
        self.nodes: list[Node] = []
        self.values: dict[str, Value] = {}
        self.writes: dict[str, frozenset[int]] = {}
        self.sizes: dict[str, Expression] = {}
        self.weights: dict[str, str] = {}
        self.constants: dict[str, torch.Tensor] = {}
        self.inputs: dict[str, Any] = {}
        self.parameters: set[str] = set()
        self.roots: set[str] = set()
        self._orders: dict[str, list[int] | None] = {}
        """For each `as_strided`, how what it reads lay in memory."""
        self._symbols: dict[str, str] = {}
        """For each number that only the data tells, export's symbol."""
        self._marks: dict[int, list[FunctionMark]] = {}
        self._folded: dict[str, int] = {}
        """The values inside Functions, each with the number of its call."""
        self._shared: dict[int, frozenset[int]] = {}
        """For the storage of a Function's output, that of the argument which it really is a view of."""

    def trace(self) -> Trace:
        program = self.exported.program
        returned = self._inline(program.graph_module, self._placeholders(), {})
        outputs = [item["ref"] if any(references(item)) else self._add_size(item) for item in returned]
        floats: frozenset[str] = frozenset()
        if count := len(self.exported.floats):
            outputs, tensors = outputs[:-count], dict(zip(self.exported.floats, outputs[-count:], strict=True))
            self.nodes, floats = with_true_floats(self.nodes, tensors, self.values)
        if self.exported.draws_anew and any(node.draw is not None for node in self.nodes):
            raise CaptureError(f"With `preserve_rng_state=False`, the model may draw other numbers {RUNS_TWICE}")
        for name in self._folded.keys() & {*outputs, *(name for node in self.nodes for name in node.reads)}:
            raise self.exported.functions[self._folded[name]].refusal(
                "leaves a tensor for later code other than by returning it. Return it from `forward`."
            )
        count = len(outputs) - len(self.exported.branches)
        answers = [answer for answer, _ in self.exported.branches]
        written = frozenset().union(*self.writes.values())
        nodes = [each for node in self.nodes for each in self._for_any_layout(node, written)]
        trace = Trace(
            self._interface(),
            tuple(nodes),
            {name: value for name, value in self.values.items() if name not in self._folded},
            self.writes,
            self.weights,
            frozenset(self.parameters),
            frozenset(self.roots),
            self.constants,
            self.sizes,
            tuple(outputs[:count]),
            self.exported.output_shape,
            dict(zip(outputs[count:], answers, strict=True)),
            self.call.autocast,
            (*self.exported.outside.values(), *{call.cls for call in self.exported.functions if call.named}),
            self.call.device,
            floats=floats,
            recomputes=self.exported.recomputes,
        )
        if self.call.derived_value:
            self._refuse_lost_numbers(trace)
        for name in (*self.inputs, *self.constants, *self.parameters):
            for writer in trace.writers(name):
                what = "an input" if name in self.inputs else self.weights.get(name, "a tensor that is not a buffer")
                remedy = "Use the operator that returns a new tensor, or `.clone()` first"
                remedy += "; or make that change in the training loop, after the step" * (name in self.parameters)
                raise CaptureError(
                    f"{trace.place(writer)} changes {what} in place, which a worker can do to buffers alone. {remedy}."
                )
        return trace

    def _refuse_lost_numbers(self, trace: Trace) -> None:
        """A number that Python has read, and that leads to no output, has gone where no later call would send it."""
        checks = [node.name for node in trace.nodes if operators.base_name(node).startswith("_assert")]
        needed = trace.ancestors([*trace.outputs, *trace.conditions, *trace.writes, *checks])
        used = {self._symbols.get(name) for name in needed}
        for line in (line for symbol, line in self.exported.numbers_read.items() if symbol not in used):
            raise CaptureError(
                f"The code at {line} reads a number from a tensor, and prints it, drops it, or hands it to something "
                "that planner cannot follow. That would happen only when the model is captured. Store the number in an "
                "attribute, a dict or a list, or return it, and use it in the training loop."
            )

    def _for_any_layout(self, node: Node, written: frozenset[int]) -> list[Node]:
        """Another device's kernels may lay a tensor out otherwise, and so that it has no such view."""
        if node.name in self._orders:
            later = itertools.dropwhile(lambda each: each is not node, self.nodes)
            written = frozenset().union(*(self.writes.get(each.name, ()) for each in later))
            return with_layout(node, self._orders[node.name], self.values, written)
        if (
            node.op in ("aten.view.default", "aten._unsafe_view.default")
            and not self.values[node.name].storages & written
        ):
            return [node.replace(op="aten.reshape.default")]
        return [node]

    def _placeholders(self) -> list[Any]:
        program, model = self.exported.program, self.call.model
        first_names: dict[int, str] = {}
        every = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        keys = {f"model.{name}": (first_names.setdefault(id(tensor), name), tensor) for name, tensor in every}
        inner = unlisted_tensors(model)
        keys |= {f"inner.{name}": (key, inner[key]) for name, key in self.exported.inner.items()}
        by_key: dict[str, str] = {}
        arguments = []
        placeholders = program.graph.find_nodes(op="placeholder", sort=True)
        for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
            name, example = node.name, node.meta["val"]
            if spec.kind == InputKind.USER_INPUT:
                name, tensor = f"input_{len(self.inputs)}", self.call.tensors[len(self.inputs)]
                self.inputs[name] = example
            elif spec.target in keys:
                key, tensor = keys[spec.target]
                name = by_key.setdefault(key, name)  # Export uses only one placeholder of a tied tensor: any one.
                self.weights[name] = key
                if spec.kind == InputKind.PARAMETER:
                    self.parameters.add(name)
            else:
                tensor = program.constants.get(spec.target)
                if not isinstance(tensor, torch.Tensor) or (tensor.requires_grad and node.users):
                    raise CaptureError(
                        f"The model uses {spec.target}, which needs a gradient or is no tensor, and is not among its "
                        "parameters. Register it with `nn.Parameter` or `nn.ModuleList`, or pass it as an argument."
                    )
                self.constants[name] = tensor.detach().clone()
            if tensor.requires_grad and torch.is_grad_enabled():
                self.roots.add(name)
            known, value = self.values.get(name, Value()), _describe(example)
            self.values[name] = replace(value, storages=value.storages | known.storages)
            arguments.append(ref(name))
        return arguments

    def _interface(self) -> Interface:
        """Describe the inputs. Each dimension keeps its first symbol; what tracing found equal becomes a guard."""
        shapes: list[tuple[Expression, ...]] = []
        guards: dict[str, Guard] = {}
        environment = None
        for index, example in enumerate(self.inputs.values()):
            shape: list[Expression] = []
            for dim, size in enumerate(example.shape):
                if not isinstance(size, torch.SymInt):
                    shape.append(size)
                    continue
                environment = size.node.shape_env
                born = _expression(torch_internals.original_expression(size))
                if not isinstance(born, str) or any(born in earlier for earlier in (*shapes, shape)):
                    born = f"s_{index}_{dim}"
                shape.append(born)
                if born != _size(size):
                    guards[repr((born, _size(size)))] = Guard(condition=["Equality", born, _size(size)])
            shapes.append(tuple(shape))
        if environment is not None:
            found = [(guard.expr, _guard_source(guard.sloc.framework_loc)) for guard in environment.guards]
            found += [(check.expr, "") for check in environment.deferred_runtime_asserts.get(None, ())]
            bound = {symbol for shape in shapes for symbol in shape if isinstance(symbol, str)}
            for expr, source in found:
                condition = _expression(environment.replace(expr))
                if condition is not True and symbols_in(condition) <= bound:
                    guards.setdefault(repr(condition), Guard(condition=condition, source=source))
        return Interface(inputs=tuple(self.inputs), shapes=tuple(shapes), guards=tuple(guards.values()))

    def _add_size(self, expression: Expression) -> str:
        name = next((name for name, known in self.sizes.items() if repr(known) == repr(expression)), None)
        if name is None:
            name = f"size_{len(self.sizes)}_"
            self.sizes[name], self.values[name] = expression, Value()
        return name

    def _inline(self, module: fx.GraphModule, arguments: Sequence[Any], region: dict[str, Any]) -> Any:
        """Append a graph's nodes. `no_grad` and autocast regions become marks on nodes, so that a cut can enter."""
        known: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            if node.op == "output":
                return self._encode(node, node.args[0], known)
            if node.op != "call_function" or str(node.target).startswith(_NO_EFFECT):
                continue
            target, example = getattr(node.target, "__name__", ""), node.meta.get("val")
            if target in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
                if target == "wrap_with_autocast":
                    _, dtype, enabled, _, body, *operands = node.args
                    dtype = dtype or torch.get_autocast_dtype(node.args[0])
                    marks: dict[str, Any] = {"autocast": torch_name(dtype) if enabled else "off"}
                else:
                    enabled, body, *operands = node.args
                    marks = {"grad": enabled}
                known[node] = self._inline(
                    getattr(module, body.target), self._encode(node, operands, known), region | marks
                )
            elif target == "getitem" and isinstance(known[node.args[0]], list):
                known[node] = known[node.args[0]][node.args[1]]
            elif isinstance(example, _SYMBOLIC) and DATA_DEPENDENT not in symbols_in(_size(example)):
                known[node] = ref(self._add_size(_size(example)))
            else:
                known[node] = ref(self._add_node(node, known, region))
        raise AssertionError("an fx graph ends with its output")

    def _encode(self, node: fx.Node, argument: Any, known: dict[fx.Node, Any]) -> Any:
        if isinstance(argument, fx.Node):
            return known[argument]
        if isinstance(argument, (list, tuple)):
            return [self._encode(node, item, known) for item in argument]
        if isinstance(argument, _SYMBOLIC):
            return ref(self._add_size(_size(argument)))
        try:
            return encode_constant(argument)
        except TypeError as error:
            raise CaptureError(
                f"`{node.target}` at {line_of(node)} takes a {error}, which cannot be sent to a worker. Leave it out."
            ) from None

    def _add_node(self, source: fx.Node, known: dict[fx.Node, Any], region: dict[str, Any]) -> str:
        target: Any = source.target
        name = source.name
        while name in self.values:
            name += "_"
        value = _describe(source.meta.get("val"), line_of(source))
        if self._shared:
            value = replace(value, storages=value.storages.union(*(self._shared.get(s, ()) for s in value.storages)))
        if str(target) in (ENTER, LEAVE):
            self.values[name] = value
            self._add_mark(name, source, self._encode(source, source.args, known), region)
            return name
        package = None
        if torch_internals.is_operator(target):
            op = str(target)
            if target.namespace != "aten":
                package = operators.registering_module(*op.split(".")[:2])
        else:
            op = f"python.{target.__name__}"
        try:
            operators.resolve(Node(name=name, op=op, package=package))
            if package == "__main__":
                raise ConfigError(f"The operator {op} is defined in the script. Move it to a module of its own.")
        except ConfigError as error:
            raise CaptureError(f"The model cannot be captured. At {value.source}\n{error}") from None
        args = self._encode(source, source.args, known)
        kwargs = {key: self._encode(source, item, known) for key, item in source.kwargs.items()}
        node = Node(name=name, op=op, args=args, kwargs=kwargs, module=_module(source), package=package, **region)
        node = self._simplified(node, value)
        self.values[name] = value
        if isinstance(source.meta.get("val"), _SYMBOLIC):
            self._symbols[name] = str(source.meta["val"])
        if op == "aten.as_strided.default":
            self._orders[name] = memory_order(source.all_input_nodes[0].meta["val"])
        if not op.startswith("python."):
            if self._draws(node):
                node = node.replace(draw=len(self.nodes))
            if written := self._written(node):
                self.writes[name] = written
        self.nodes.append(node)
        return name

    def _add_mark(self, name: str, source: fx.Node, args: list[Any], region: dict[str, Any]) -> None:
        """Note where a Function begins, or at its end put one node in the place of all since."""
        marks, call = self._marks.setdefault(args[-1], []), self.exported.functions[args[-1]]
        if str(source.target) == ENTER:
            marks.append(FunctionMark(name, args[0]["ref"], len(self.nodes)))
            return
        args[1] = [size if isinstance(size, dict) else ref(self._add_size(size)) for size in args[1]]
        folded, start = fold(call, marks, args, self.nodes, self.values, self.writes), marks[0].position
        for inner in (*(mark.name for mark in marks), *(node.name for node in self.nodes[start:])):
            self._folded[inner] = args[-1]
            self.writes.pop(inner, None)
        value = self.values[name]
        for output, argument in folded.views.items():
            self._shared |= dict.fromkeys(value.parts[output].storages, self.values[folded.reads[argument]].storages)
        storages = value.storages.union(*(self._shared.get(storage, ()) for storage in value.storages))
        self.values[name] = replace(value, storages=storages, source=call.line)
        node = Node(name=name, op=FUNCTION, args=tuple(map(ref, folded.reads)), module=_module(source), **region)
        self.nodes[start:] = [node.replace(function=folded.function, draw=start if folded.draws else None)]

    def _simplified(self, node: Node, value: Value) -> Node:
        """Rewrite operators that read a tensor for its dtype alone, or would treat a micro-batch of 1 otherwise."""
        name = operators.base_name(node)
        if node.kwargs and node.package is None:  # An older torch may not know an argument that is left as it is.
            defaults = operators.named_arguments(node.replace(kwargs={}))
            given = {k: v for k, v in node.kwargs.items() if k not in defaults or repr(v) != repr(defaults[k])}
            node = node.replace(kwargs=given)
        if name in _FACTORIES:
            kwargs = node.kwargs | {"dtype": encode_constant(value.dtype), "device": {"device": None}}
            return node.replace(op=f"aten.{_FACTORIES[name]}", args=node.args[1:], kwargs=kwargs)
        if name == "type_as":
            return node.replace(op="aten.to.dtype", args=(node.args[0], encode_constant(value.dtype)))
        if name == "detach_":
            return node.replace(op="aten.detach.default")
        if name in ("squeeze", "squeeze_") and (shape := self.values[node.args[0]["ref"]].shape):
            asked = operators.named_arguments(node).get("dim", list(range(len(shape))))
            dims = [dim for dim in (asked if isinstance(asked, list) else [asked]) if shape[dim] == 1]
            return node.replace(op=f"aten.{name}.dims", args=(node.args[0], dims), kwargs={})
        return node

    @staticmethod
    def _draws(node: Node) -> bool:
        if torch.Tag.nondeterministic_seeded not in operators.resolve(node).tags:  # type: ignore[attr-defined]
            return False
        named = operators.named_arguments(node)
        return named.get("train", named.get("training", True)) and not any(named.get(rate) == 0 for rate in _RATES)

    def _written(self, node: Node) -> frozenset[int]:
        named = operators.named_arguments(node)
        changed = [named.get(name) for name in _written_arguments(operators.resolve(node))]
        if named.get("training", named.get("use_input_stats")):  # Normalisation's schema does not admit to this.
            changed += [named.get(name) for name in STATISTICS]
        return frozenset().union(*(self.values[name].storages for name in references(changed)))
