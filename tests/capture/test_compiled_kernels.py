"""Compiled code may keep state that nothing can see. Only a known library, or the user, can vouch for it."""

import ctypes
import functools
import importlib
import shutil
import subprocess
import sys
import sysconfig
import types

import cffi
import pytest
import torch
from grpc._cython import cygrpc

from planner import CaptureError
from tests.capture.test_capture import X, assert_exact, captured
from tests.support.parity import compare
from tests.support.tiny import Custom, numbers

SOURCE = """
#include <Python.h>
static double factor = 2;
static PyObject *get(PyObject *, PyObject *) { return PyFloat_FromDouble(factor); }
extern "C" void set_factor(int value) { factor = value; }
static PyMethodDef methods[] = {{"get", get, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "hidden_factor", NULL, -1, methods};
PyMODINIT_FUNC PyInit_hidden_factor() { return PyModule_Create(&module); }
"""


@pytest.fixture(scope="module")
def _extension(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("It takes g++.")
    folder = tmp_path_factory.mktemp("extension")
    command = ["g++", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-xc++", "-", "-o", "hidden_factor.so"]
    subprocess.run(command, input=SOURCE, text=True, cwd=folder, check=True, timeout=60)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        importlib.import_module("hidden_factor")
    yield
    del sys.modules["hidden_factor"]


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * sys.modules["hidden_factor"].get()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * sys.modules["hidden_factor"].get()


@pytest.mark.usefixtures("_extension")
def test_an_unknown_kernel_goes_to_the_workers_only_on_the_users_word(monkeypatch):
    model = Custom(lambda m, x: Scaled.apply(m.chain(x)))
    with pytest.raises(CaptureError, match="PLANNER_PURE_KERNELS=hidden_factor"):
        captured(model, X)
    monkeypatch.setenv("PLANNER_PURE_KERNELS", "other")
    with pytest.raises(CaptureError, match="PLANNER_PURE_KERNELS=hidden_factor,other"):
        captured(model, X)
    monkeypatch.setenv("PLANNER_PURE_KERNELS", "other, hidden_factor")
    assert_exact(model, X)


@pytest.mark.usefixtures("_extension")
def test_a_packages_name_covers_the_extension_that_it_calls(monkeypatch):
    monkeypatch.setenv("PLANNER_PURE_KERNELS", __name__.partition(".")[0])
    assert_exact(Custom(lambda m, x: Scaled.apply(m.chain(x))), X)


@pytest.mark.usefixtures("_extension")
def test_a_kernel_outside_a_function_gets_a_remedy_too():
    with pytest.raises(CaptureError, match=r"autograd\.Function.*PLANNER_PURE_KERNELS=hidden_factor"):
        captured(Custom(lambda m, x: m.chain(x) * sys.modules["hidden_factor"].get()), X)


@pytest.mark.usefixtures("_extension")
def test_a_kernel_whose_state_changes_trains_as_in_plain_pytorch(cluster):
    set_factor = ctypes.CDLL(sys.modules["hidden_factor"].__file__).set_factor

    def loop(model, optimizer):
        for step in range(3):
            set_factor(step + 1)
            optimizer.zero_grad()
            model(numbers(4, 4, seed=step)).square().mean().backward()
            optimizer.step()

    _, [warning] = compare(Custom(lambda m, x: Scaled.apply(m.chain(x))), loop, cluster(1))
    assert "PLANNER_PURE_KERNELS=hidden_factor" in warning


def imported(_):
    from grpc._cython.cygrpc import get_fork_epoch

    return get_fork_epoch()


TABLE = {"epoch": functools.partial(cygrpc.get_fork_epoch)}
LONG = [*range(1000), cygrpc.get_fork_epoch]
DEEP = functools.reduce(lambda a, _: types.SimpleNamespace(a=a), range(5), types.SimpleNamespace(kernel=LONG[-1]))
ROUTES = {
    "a global": lambda m: cygrpc.get_fork_epoch(),
    "an attribute": lambda m: m.holder.kernel(),
    "a default": lambda m, kernel=cygrpc.get_fork_epoch: kernel(),
    "a closure": (lambda module: lambda m: module.get_fork_epoch())(cygrpc),
    "a table": lambda m: TABLE["epoch"](),
    "an import": imported,
    "a long chain": lambda m: DEEP.a.a.a.a.a.kernel(),
    "a long list": lambda m: LONG[-1](),
    "a computed name": lambda m: getattr(m.holder, "lenrek"[::-1])(),
    "a module's name": lambda m: sys.modules["grpc._cython.cygrpc"].get_fork_epoch(),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_cython_function_is_found_though_no_hook_hears_of_it(route):
    holder, call = types.SimpleNamespace(kernel=cygrpc.get_fork_epoch), ROUTES[route]
    with pytest.raises(CaptureError, match="compiled code of `grpc`"):
        captured(Custom(lambda m, x: m.chain(x) * (1 + call(m)), holder=holder), X)


def test_a_cython_function_that_the_forward_does_not_name_is_no_obstacle():
    assert_exact(Custom(lambda m, x: m.chain(x), kernel=cygrpc.get_fork_epoch), X)


def test_a_call_through_ctypes_is_found():
    library = ctypes.CDLL(None)
    with pytest.raises(CaptureError, match="compiled code of `ctypes`"):
        captured(Custom(lambda m, x: m.chain(x) * library.abs(-2)), X)


def test_a_call_through_cffi_is_found():
    (ffi := cffi.FFI()).cdef("int abs(int);")
    library = ffi.dlopen(None)
    for forward in (lambda m, x: m.chain(x) * library.abs(-2), lambda m, x, f=library.abs: m.chain(x) * f(-2)):
        with pytest.raises(CaptureError, match="compiled code of `cffi`"):
            captured(Custom(forward), X)


def test_an_operator_with_a_compiled_kernel_is_found(monkeypatch):
    monkeypatch.setitem(sys.modules, "_test", types.ModuleType("_test"))
    with pytest.raises(CaptureError, match="compiled code of `_test`"):
        captured(Custom(lambda m, x: torch.ops._test.leaky_relu(m.chain(x), 0.1)), X)
