"""Every way to write to a dict makes it a suspect, with version tags and without."""

import ctypes
import threading
from collections import OrderedDict

import pytest
from torch import nn

from planner.capture import dict_watch, places
from planner.capture.dict_watch import DictWatch, dict_behind
from planner.capture.identities import IdentityWatch
from planner.capture.reads import Reads
from planner.capture.state import StateSnapshot


@pytest.fixture(autouse=True, params=sorted({dict_watch.HAS_TAGS, False}), ids=lambda tags: f"tags={tags}")
def has_tags(request, monkeypatch):
    for module in (dict_watch, places):
        monkeypatch.setattr(module, "HAS_TAGS", request.param)
    return request.param


WRITES = {
    "store": lambda table: table.__setitem__("a", 2),
    "store an equal object": lambda table: table.__setitem__("a", 1.0),
    "add": lambda table: table.setdefault("b", 1),
    "delete": lambda table: table.__delitem__("a"),
    "pop": lambda table: table.pop("a"),
    "popitem": lambda table: table.popitem(),
    "clear": lambda table: table.clear(),
    "update": lambda table: table.update(a=2),
    "rename": lambda table: table.update(b=table.pop("a")),
    "in C": lambda table: ctypes.pythonapi.PyDict_SetItem(*map(ctypes.py_object, (table, "a", 2))),
}


@pytest.mark.parametrize("cls", [dict, OrderedDict])
@pytest.mark.parametrize("write", WRITES)
def test_a_dict_is_a_suspect_from_a_write_until_it_is_cleared(write, cls, has_tags):
    tables = [cls(a=1) for _ in range(5)]
    watch = DictWatch(tables)
    assert watch.suspects() == [0, 1, 2, 3, 4]
    watch.clear(watch.suspects())
    assert watch.suspects() == []
    WRITES[write](tables[3])
    assert watch.suspects() == watch.suspects() == ([3] if has_tags else [0, 1, 2, 3, 4])
    watch.clear(watch.suspects())
    assert watch.suspects() == []


def test_writes_are_seen_after_the_interpreter_has_specialized_them():
    class Holder:
        pass

    holder, scope = Holder(), {}
    exec("def write(value):\n    global name\n    name = value", scope)
    watch = DictWatch([vars(holder), dict_behind(vars(Holder)), scope])
    for value in range(3000):
        watch.clear(watch.suspects())
        if value % 3 == 0:
            holder.name = value
        elif value % 3 == 1:
            Holder.name = value
        else:
            scope["write"](value)
        assert value % 3 in watch.suspects()


def deep(layers):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1, 1), nn.Dropout()) for _ in range(layers)))
    for block in model:
        block.sizes, block.names = [1, 2], {"a"}
    return model


def test_an_equal_list_in_the_place_of_another_stays_watched():
    model = deep(2)
    snapshot = StateSnapshot(model, {}, Reads())
    model[1].sizes = [1, 2]
    assert snapshot.change() is None and snapshot.change() is None
    model[1].sizes.append(3)
    assert snapshot.change() == snapshot.change() == "Sequential.1.sizes"
    model[1].sizes.pop()
    model[0].names.add("b")
    assert snapshot.change() == "Sequential.0.names.b"


def test_python_looks_into_as_many_places_however_deep_the_model_is(monkeypatch, has_tags):
    looks, plain = [], places.Place.contents
    for layers in (2, 20):
        snapshot = StateSnapshot(model := deep(layers), {}, Reads())
        model.eval()
        assert snapshot.change() == "Sequential.training"
        model.train()
        assert snapshot.change() is None
        looks.append([])
        with monkeypatch.context() as patch:
            patch.setattr(places.Place, "contents", lambda place: looks[-1].append(place) or plain(place))
            model.train()
            assert snapshot.change() is None
        model[-1][0].bias.requires_grad_(False)
        assert snapshot.change() == f"{layers - 1}.0.bias.requires_grad"
    assert len(looks[0]) == len(looks[1])


@pytest.mark.parametrize("cls", [dict, OrderedDict, nn.ModuleDict])
def test_another_order_of_the_same_entries_is_a_change(cls):
    model = deep(1)
    table = model.steps = cls({"a": nn.ReLU(), "b": nn.Tanh()})
    snapshot = StateSnapshot(model, {}, Reads())
    assert snapshot.change() is None
    if cls is OrderedDict:
        table.move_to_end("a")
    else:
        table["a"] = table.pop("a")
    assert snapshot.change() == "Sequential.steps"


def test_an_objects_class_and_dict_are_watched_without_a_look_at_each(has_tags):
    class Proxy:
        __dict__ = property(lambda self: {"made": "anew"})

    class Local(threading.local):
        pass

    watch, modules = IdentityWatch(), [nn.ReLU() for _ in range(5)]
    for number, value in enumerate([*modules, Proxy(), Local(), threading.local(), iter(())]):
        watch.add_object(str(number), value)
    assert watch.change() is None and bool(watch._suspects()) != has_tags
    for name, other in (("__class__", nn.Tanh), ("__dict__", dict(vars(modules[3])))):
        before = getattr(modules[3], name)
        setattr(modules[3], name, other)
        assert watch.change() == f"3.{name}"
        setattr(modules[3], name, before)
        assert watch.change() is None
