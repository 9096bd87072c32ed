"""Compiled code may keep state that nothing can see. Only a known library, or the user, can vouch for it."""

import importlib
import shutil
import subprocess
import sys
import sysconfig
import types

import pytest
import torch
from grpc._cython import cygrpc

from planner import CaptureError
from tests.capture.test_capture import X, assert_exact, captured
from tests.support.tiny import Custom

SOURCE = """
#include <Python.h>
static double factor = 2;
static PyObject *get(PyObject *, PyObject *) { return PyFloat_FromDouble(factor); }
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
    monkeypatch.setenv("PLANNER_PURE_KERNELS", "other, hidden_factor")
    assert_exact(model, X)


def test_a_cython_function_is_found_though_no_hook_hears_of_it():
    with pytest.raises(CaptureError, match="compiled code of `grpc`"):
        captured(Custom(lambda m, x: m.chain(x) * (1 + cygrpc.get_fork_epoch())), X)


def test_an_operator_with_a_compiled_kernel_is_found(monkeypatch):
    monkeypatch.setitem(sys.modules, "_test", types.ModuleType("_test"))
    with pytest.raises(CaptureError, match="compiled code of `_test`"):
        captured(Custom(lambda m, x: torch.ops._test.leaky_relu(m.chain(x), 0.1)), X)
