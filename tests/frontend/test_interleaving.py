"""A thread may be anywhere in its reading of a tensor when another makes that a handle, or an ordinary tensor again."""

import copy
import functools
import io
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

import planner
from planner.frontend.tensors.handles import guard_handles, target_of
from tests.support import tiny
from tests.support.parity import sgd

pytestmark = pytest.mark.usefixtures("workers")


def save(tensor):
    torch.save(tensor, file := io.BytesIO())
    return file.getvalue()


READS = {
    "save": save,
    "deepcopy": copy.deepcopy,
    "to": lambda tensor: tensor.to("cpu", torch.float64, copy=True),
    "clone": lambda tensor: tensor.clone(),
    "data": lambda tensor: tensor.data,
}


def interrupted(read, place, switch):
    """Read, and call `switch` at one of the places at which Python may change threads. None if there are fewer."""
    count = itertools.count()

    def hear(frame, event, _):
        if event in ("call", "c_return") and next(count) == place:
            switch()

    sys.setprofile(hear)
    try:
        value = read()
    finally:
        sys.setprofile(None)
    return value if next(count) > place else None


@pytest.mark.parametrize("read", READS)
def test_a_read_is_right_wherever_a_tensor_changes_its_class(read, cluster, chain_plan, monkeypatch):
    monkeypatch.setattr("planner.frontend.tensors.copies._NOTABLE_BYTES", 0)
    model = tiny.language()
    weight = model.blocks[1].weight
    expected = weight.detach().clone()
    with planner.parallelize(model, sgd(model.parameters()), cluster(), plan=chain_plan), ThreadPoolExecutor(1) as pool:
        model(**tiny.words(0))["loss"].item()
        weights, (key, _) = target_of(weight)[:2]

        def change(to_ordinary):
            if weights.lock.acquire(blocking=False):
                try:
                    weights.bring_to_driver([key]) if to_ordinary else weights.flush()
                finally:
                    weights.lock.release()

        def switch():
            changes.append(pool.submit(change, to_ordinary))
            wait(changes[-1:], 0.1)  # It may need a lock that the reader has.

        for to_ordinary, is_parameter in itertools.product((False, True), repeat=2):
            for place in itertools.count():
                change(False)
                tensor, changes = weight if is_parameter else weight.detach(), []
                if is_parameter or to_ordinary:
                    change(not to_ordinary)
                if (value := interrupted(functools.partial(READS[read], tensor), place, switch)) is None:
                    break
                changes[0].result(60)
                value = torch.load(io.BytesIO(value)) if read == "save" else value
                assert torch.equal(value.to(expected), expected), (to_ordinary, is_parameter, place)
                assert read == "to" or value.device == expected.device, (to_ordinary, is_parameter, place)
                assert torch.equal(tensor, expected) and tensor.device == expected.device
                del value, tensor
            assert place > 0


def test_a_subclass_may_pass_the_memo_on_by_name():
    class Named(torch.nn.Parameter):
        def __deepcopy__(self, memo):
            return super().__deepcopy__(memo=memo)

    with guard_handles():
        twin = copy.deepcopy(Named(torch.arange(2.0)))
    assert type(twin) is Named and twin.tolist() == [0, 1]
