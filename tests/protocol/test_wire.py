import dataclasses
import io
import json
import math
import random
import struct

import pytest
import torch

from planner.protocol import wire
from planner.protocol.errors import WireError
from planner.protocol.job_messages import Act, CommandList, ProveLayer
from planner.protocol.link_messages import Request
from planner.schedule.actions import Action, Kind
from planner.worker.measuring.trial import idle_layer
from tests.support.wire_bytes import dumps, loads

TREE = {
    "plain": [None, True, 0, -(2**63), 10**5000, 1.5, -0.0, math.inf, 1 - 2j, "é\ud800", b"", b"\x00\xff"],
    7: ((), [], {}, ("T", "t"), ["l"], {"7": 1, 7: 2, -(2**70): 3}),
    "dtype": torch.bfloat16,
}


def again(value):
    return loads(dumps(value))


def message(tree, data=b"", *, data_bytes=None):
    text = tree if isinstance(tree, bytes) else json.dumps(tree).encode()
    return struct.pack("<4sIQ", wire._MAGIC, len(text), len(data) if data_bytes is None else data_bytes) + text + data


def test_messages_arrive_as_their_classes_and_cannot_be_changed():
    act = Act(7, Action(2, Kind.FORWARD, 0), {"size": 3})
    sent = Request(1, CommandList([(None, act), (4, ProveLayer(idle_layer()))]))
    copy = again(sent)
    assert copy == sent and copy.body.commands[0][1].action.kind is Kind.FORWARD
    with pytest.raises(dataclasses.FrozenInstanceError):
        copy.number = 2


def test_trees_keep_their_values_and_types():
    copy = again(TREE)
    assert copy == TREE
    assert [type(item) for item in copy["plain"]] == [type(item) for item in TREE["plain"]]
    assert math.copysign(1, copy["plain"][6]) == -1 and math.isnan(again(math.nan))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", wire.DTYPES.values(), ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (2, 3)])
def test_every_dtype_and_shape_arrives_bit_for_bit(dtype, shape):
    raw = (torch.arange(math.prod(shape) * dtype.itemsize) % (2 if dtype == torch.bool else 251)).to(torch.uint8)
    tensor = raw.view(dtype).reshape(shape) if raw.numel() else torch.empty(shape, dtype=dtype)
    copy = again(tensor)
    assert (copy.dtype, copy.shape) == (dtype, shape)
    assert not raw.numel() or torch.equal(copy.reshape(-1).view(torch.uint8), raw)


BASE = torch.arange(120.0).reshape(2, 3, 4, 5)


@pytest.mark.parametrize(
    "tensor", [BASE.permute(3, 0, 2, 1), BASE.to(memory_format=torch.channels_last), BASE[1], BASE[1:].mT]
)
def test_dense_tensors_keep_their_strides(tensor):
    copy = again(tensor)
    assert torch.equal(copy, tensor) and copy.stride() == tensor.stride()


@pytest.mark.parametrize(
    "tensor",
    [BASE[..., ::2], BASE[0, 0, 0].expand(3, 5), BASE.unfold(3, 2, 1), (BASE * 1j).conj(), (BASE * 1j).conj().imag],
)
def test_other_views_arrive_contiguous(tensor):
    copy = again(tensor)
    assert torch.equal(copy, tensor) and copy.is_contiguous()


def test_a_parameter_arrives_as_a_plain_tensor_and_both_stay_resizable():
    parameter = torch.nn.Parameter(torch.ones(4))
    copy = again(parameter)
    assert type(copy) is torch.Tensor and not copy.requires_grad
    for tensor in (parameter, copy.add_(1)):
        tensor.untyped_storage().resize_(0)
    with pytest.raises((WireError, RuntimeError)):
        dumps(parameter)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_tensor_arrives_on_the_cpu():
    copy = again(BASE.cuda().mT)
    assert torch.equal(copy, BASE.mT) and copy.stride() == BASE.mT.stride()


class Hollow(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4,))

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return cls()


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "make",
    [
        object,
        set,
        looped,
        Hollow,
        lambda: {(1, 2): 3},
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.empty(2, device="meta"),
        lambda: torch.qint8,
        lambda: torch.ones(1).expand(2**40),
    ],
)
def test_what_cannot_be_sent_raises_and_writes_nothing(make):
    file = io.BytesIO()
    with pytest.raises(WireError):
        wire.dump([torch.ones(3), make()], file)
    assert file.getvalue() == b""


def test_a_file_holds_value_after_value_and_tells_its_end_from_damage(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        for value in (TREE, None, BASE):
            wire.dump(value, file)
    with (tmp_path / "log").open("rb") as file:
        assert (wire.load(file), wire.load(file)) == (TREE, None) and torch.equal(wire.load(file), BASE)
        with pytest.raises(EOFError):
            wire.load(file)
    with pytest.raises(WireError, match="cut short"):
        wire.load(io.BytesIO(dumps(BASE)[:-1]))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (struct.pack("<4sIQ", wire._MAGIC, 2**32 - 1, 0), "limit is 64.0 MiB"),
        (message(None, data_bytes=2**60), "limit is 128.0 GiB"),
        (message({"tensor": ["uint8", [2**36], [1]]}, data_bytes=2**36), "limit is 32.0 GiB"),
        (message({"tensor": ["uint8", [2**30], [1]]}, b"x"), "more data than it holds"),
        (message({"tensor": ["uint8", [2], [2**40]]}, b"xx"), "gaps"),
        (message({"tensor": ["uint8", [2, 2], [1, 1]]}, b"xxxx"), "overlaps"),
        (message({"tensor": ["uint8", [-1], [1]]}), "natural"),
        (message({"tensor": ["uint8", [1] * 65, [1] * 65]}, b"x"), "dimensions"),
        (message({"dtype": "load"}), "no dtype"),
        (message({"dict": [[[], 1]]}), "key"),
        (message(b"[" * 100_000), "parsed"),
        (message(b"[" * 200 + b"0" + b"]" * 200), "nested"),
        (message({"message": ["Pickle"]}), "not a message"),
        (message({"message": ["Abort", "one", 2]}), "`number` in Abort"),
        (message(None, b"x"), "more data than it describes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_are_checked_before_allocating(data, words, monkeypatch):
    monkeypatch.delattr(torch, "empty_strided")
    with pytest.raises(WireError, match=words):
        loads(data)


def test_damaged_bytes_raise_nothing_but_wire_errors():
    rng = random.Random(0)
    whole = dumps([{**TREE, "plain": TREE["plain"][5:]}, BASE[0, 0].mT, torch.ones(0, 2), torch.tensor(True)])
    for _ in range(5000):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.choice([b"", rng.randbytes(1), b"9", b"-", b"[", b","])
        try:
            loads(bytes(data))
        except WireError:
            continue


def test_well_formed_nonsense_raises_nothing_but_wire_errors():
    rng = random.Random(1)
    atoms = [None, True, 0, 1, 2, -1, 2**31, 2**62, 2**63, 10**400, 0.5, math.nan, "", "zz", "uint8", "float64", {}]

    def numbers(count):
        return [rng.choice([0, 0, 1, 1, 2, 2**62, rng.choice(atoms)]) for _ in range(count)]

    def node(depth):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice(atoms)
        if rng.random() < 0.4:
            return {"tensor": [rng.choice(["uint8", "float64"]), numbers(count := rng.randrange(5)), numbers(count)]}
        tag = rng.choice(["tuple", "dict", "tensor", "dtype", "bytes", "complex", "int", "float", "message", "record"])
        return {tag: rng.choice([node(0), [node(depth - 1) for _ in range(rng.randrange(4))]])}

    for _ in range(10_000):
        try:
            loads(message(node(3), bytes(rng.choice([0, 1, 2, 8]))))
        except WireError:
            continue
