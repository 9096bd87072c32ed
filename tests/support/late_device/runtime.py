"""Runs the real `CudaDevice` on a CPU, over a stand-in for `torch.cuda` whose copies finish as late as they may.

Until something waits for it, the target of a copy holds rubbish, and it stays so if the copy broke one of CUDA's rules.
The folder that LATE_DEVICE names gets a line for each wait of the computing thread, and a file `fault` there is
acted out. With a file `aborts`, an error ends the process before it can report.
This checks our logic, and is no run on hardware.
"""

import contextlib
import os
import sys
import threading
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import torch

from planner.program import interpret
from planner.program.nested import map_tensors
from planner.worker import devices, groups
from planner.worker.devices.vendors import CudaDevice
from planner.worker.scheduler import ActionScheduler

ASSERT = "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously reported"
FOLDER = Path(os.environ.get("LATE_DEVICE", ""))
_state = SimpleNamespace(sticky=None, hangs=False)
_thread = threading.local()
_copy, _empty_strided = torch.Tensor.copy_, torch.empty_strided


def _log(name, line):
    with (FOLDER / name).open("a") as file:
        file.write(f"{line}\n")


def _in_an_action():
    frame = sys._getframe()
    while frame and frame.f_code not in (ActionScheduler._run.__code__, ActionScheduler._add_weight_gradients.__code__):
        frame = frame.f_back
    return frame is not None


def _host_waits():
    if threading.current_thread() is threading.main_thread():
        _log("waits", "in a micro-batch" if _in_an_action() else "between them")
    while _state.hangs:
        pass  # CUDA spins.
    if _state.sticky:
        raise RuntimeError(_state.sticky)


def _act_out_a_fault():
    if _in_an_action() and (FOLDER / "fault").exists():
        kind, _, words = (FOLDER / "fault").read_text().partition(" ")
        (FOLDER / "fault").unlink()
        _state.hangs, _state.sticky = kind == "hang", words if kind == "sticky" else None
        if kind == "once":
            raise RuntimeError(words)


def _take_copies(stream):
    """Those that this thread has queued. Another thread's need not be waited for."""
    return vars(_thread).setdefault("copies", {}).pop(stream, [])


def _finish(copies):
    while copies:
        copies.pop(0)()


class Event:
    def __init__(self, **_):
        self.copies, self.at_s = [], 0.0

    def synchronize(self):
        _host_waits()
        _finish(self.copies)

    def query(self):
        return not _state.hangs

    def elapsed_time(self, other):
        return (other.at_s - self.at_s) * 1000


class Stream:
    def __init__(self, *_):
        pass

    def wait_stream(self, other):
        if self is COMPUTE:
            _finish(_take_copies(other))
        else:
            _thread.ordered = other is COMPUTE

    def record_event(self, event):
        _act_out_a_fault()
        event.copies, event.at_s, _thread.ordered = _take_copies(self), time.perf_counter(), False
        return event

    def synchronize(self):
        _host_waits()

    def query(self):
        return not _state.hangs


COMPUTE = Stream()


@contextlib.contextmanager
def _on(stream):
    _thread.stream = stream
    try:
        yield
    finally:
        _thread.stream = COMPUTE


def _late_copy(target, source, non_blocking=False):
    if not non_blocking:
        return _copy(target, source)
    stream, ordered = getattr(_thread, "stream", COMPUTE), getattr(_thread, "ordered", False)

    def finish():
        downloads = getattr(target, "pinned", False) and ordered and getattr(source, "used_on", None) is stream
        uploads = getattr(source, "pinned", False) and getattr(target, "used_on", None) is COMPUTE
        if stream is not COMPUTE and (downloads or uploads):
            _copy(target.data, source)

    vars(_thread).setdefault("copies", {}).setdefault(stream, []).append(finish)
    return target.fill_(torch.nan if target.is_floating_point() else 1)


def _freed():
    """torch's allocators record an event when such memory is freed, and an error there ends the process."""
    if _state.sticky and (FOLDER / "aborts").exists():
        os.write(
            2, f"terminate called after throwing an instance of 'c10::Error'\n  what(): {_state.sticky}\n".encode()
        )
        os._exit(134)


def _pinned(tensor, pinned=True):
    weakref.finalize(tensor.untyped_storage(), _freed).atexit = False
    tensor.pinned = pinned
    return tensor


def _waiting(method):
    def waits(tensor, *args, **kwargs):
        if _in_an_action() and (method.__name__ != "to" or isinstance(args[0], torch.device)):
            _host_waits()
        return method(tensor, *args, **kwargs)

    return waits


def _asserting(operator):
    def kernel(*args, **kwargs):
        try:
            return operator(*args, **kwargs)
        except IndexError:  # The host goes on, and hears of it when it next waits.
            _state.sticky = ASSERT
            return operator(*map_tensors(lambda t: t if t.is_floating_point() else t * 0, args), **kwargs)

    return kernel


def _alone(move):
    moving = []

    def logged(*args, **kwargs):
        moving.append(None)
        _log("moves", f"{threading.current_thread().name} {len(moving)}")
        try:
            return move(*args, **kwargs)
        finally:
            moving.pop()

    return logged


def install():
    card = SimpleNamespace(name="Late", major=7, minor=5, multi_processor_count=0, uuid=str(FOLDER))
    runtime = SimpleNamespace(
        Event=Event,
        Stream=Stream,
        stream=_on,
        current_stream=lambda _: COMPUTE,
        get_device_properties=lambda _: card,
        get_arch_list=lambda: ["sm_75"],
        mem_get_info=lambda _: (2**32, 2**32),
        **dict.fromkeys(("set_device", "reset_peak_memory_stats", "empty_cache"), lambda *_: None),
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), lambda _: 0),
    )
    devices.open_device = lambda _: CudaDevice(torch.device("cpu"), runtime)
    torch.Tensor.copy_ = _late_copy
    torch.Tensor.pin_memory = lambda tensor: _pinned(tensor.clone())
    torch.Tensor.record_stream = lambda tensor, stream: setattr(tensor, "used_on", stream)
    torch.empty_strided = lambda *args, pin_memory=False, **kwargs: _pinned(_empty_strided(*args, **kwargs), pin_memory)
    for name in ("item", "tolist", "cpu", "to", "__bool__", "__float__", "__int__"):
        setattr(torch.Tensor, name, _waiting(getattr(torch.Tensor, name)))
    resolve = interpret.resolve
    interpret.resolve = lambda *args: _asserting(resolve(*args))
    groups.ONE_AT_A_TIME = ("gloo",)  # In NCCL's place.
    groups.Lane.move = _alone(groups.Lane.move)
