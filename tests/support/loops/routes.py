"""The operations that take a tensor by a route which torch shows no subclass, or that use a second thread."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.device import ON_A_CARD
from tests.support.loops.edits import TARGETS, WHICH
from tests.support.loops.registry import OPERATIONS, SKIPPED, operation


def _as_data(tensor):
    other = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    other.data = tensor
    return other


ROUTES = {
    "tensor": torch.tensor,
    "as_tensor": lambda t: torch.as_tensor(t, dtype=torch.complex128).real,
    "asarray": lambda t: torch.asarray(t, copy=True, requires_grad=False),
    "new_tensor": lambda t: torch.zeros(1, dtype=t.dtype).new_tensor(t),
    "data": _as_data,
    "variable": torch.autograd.Variable,
    "as_subclass": lambda t: t.as_subclass(torch.Tensor),
    "set_": torch.no_grad()(lambda t: torch.empty(0, dtype=t.dtype).set_(t)),
    "dlpack": lambda t: torch.from_dlpack(t.detach()),
    "array": lambda t: torch.from_numpy(t.detach().numpy()),
}
if ON_A_CARD:  # These make a tensor on the CPU, with which a card's cannot share its memory.
    del ROUTES["set_"], ROUTES["dlpack"], ROUTES["array"]


@operation(8, ROUTES, TARGETS, WHICH)
@torch.no_grad()
def take(side, route, target, which):
    taken = [ROUTES[route](tensor) for tensor in side.tensors(target, which)]
    return side.hold(route, target, taken) if taken else SKIPPED


@operation(4, range(2), ["tensors", "rows"])
def hold_optimizer_state(side, index, form):
    if index >= len(side.optimizers):
        return SKIPPED
    states = side.optimizers[index].state_dict()["state"].values()
    tensors = [value for state in states for value in state.values() if torch.is_tensor(value) and value.dim()]
    return side.hold(f"optimizer's {form}", "grad", [each[1:] if form == "rows" else each for each in tensors])


@operation(4, [4, 6])
def train_on_another_thread(side, rows):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(OPERATIONS["train"].function, side, "inside", rows).result(120)


@operation(4, ["save", "read"], [4, 6])
def train_beside_a_reader(side, how, rows):
    done = threading.Event()

    def read():
        while not done.wait(0.001):
            if how == "save":
                torch.save(side.model.state_dict(), io.BytesIO())
            else:
                [p.detach().sum().item() for p in side.model.parameters()]

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            return OPERATIONS["train"].function(side, "inside", rows)
        finally:
            done.set()
            reading.result(120)
