"""Makes `torch.cuda` answer for the emulated cards."""

import atexit
import contextlib
import ctypes
import os
import sys
import time
import types

import emulated_attention
import emulated_kernels
import torch

TAKEN_BYTES = 1230 * 2**20
"""Of each card, as if by other programs. transformers cannot load onto a card that has less than 1.2 GiB in all."""


class Stream:
    """All work is done when its call returns, so there is nothing to order."""

    cuda_stream = 0

    def __init__(self, *_, **__):
        pass

    wait_stream = wait_event = synchronize = __init__

    def query(self):
        return True

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event


class Event(Stream):
    wait = Stream.__init__

    def record(self, stream=None):
        self.at_s = time.perf_counter()

    def elapsed_time(self, later):
        return 1000 * (later.at_s - self.at_s)


def install(native, visible):
    """`visible` has the cards that this process sees, by their places in the machine."""
    state = os.environ["EMULATED_GPUS_STATE"]
    cards = [_properties(card, uuid=f"{os.path.basename(state)}-{place}") for place, card in visible.items()]
    generators = tuple(torch.Generator() for _ in cards)
    for number, (place, card, generator) in enumerate(zip(visible, cards, generators, strict=True)):
        free_bytes = ctypes.c_int64(card.total_memory - TAKEN_BYTES)
        native.add_card(number, place, 10 * card.major + card.minor, free_bytes, ctypes.c_void_p(generator._cdata))
    native.install(os.open(state, os.O_RDWR))
    emulated_kernels.install()
    emulated_attention.install()

    def index(device=None):
        number = device if device is None or isinstance(device, int) else torch.device(device).index
        number = native.current_card() if number is None or number < 0 else number
        if number >= len(cards):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return number

    answers = _device_functions(native, cards, index) | _memory_functions(native, cards, index)
    # Dynamo wants each name to be a function of its own.
    answers = {name: _wrapped(function) for name, function in answers.items()}
    answers |= {"_initialized": True, "default_generators": generators, "Stream": Stream, "Event": Event}
    vars(torch.cuda).update(answers)
    for module in (torch.cuda.random, torch.cuda.memory, torch.cuda.graphs):
        vars(module).update({name: value for name, value in answers.items() if hasattr(module, name)})
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # Or each RNN warns that there is no cuDNN.
    _teach_storages(native)
    # A card's autograd thread frees a backward after that has returned, and aborts a process that is ending by then.
    atexit.register(time.sleep, 0.05)
    # device.cpp has the kernels that this module would register.
    sys.modules["bitsandbytes.backends.cuda.ops"] = types.ModuleType("ops")


def _properties(card, uuid):
    capability, mebibytes = card.split(":")
    major, minor = map(int, capability.split("."))
    return types.SimpleNamespace(
        name=f"Emulated sm_{major}{minor}",
        major=major,
        minor=minor,
        total_memory=int(mebibytes) * 2**20 + TAKEN_BYTES,
        multi_processor_count=1,
        is_integrated=False,
        uuid=uuid,
    )


def _wrapped(function):
    return lambda *given, **named: function(*given, **named)


def _device_functions(native, cards, index):
    def exchange(number):
        before = native.current_card()
        native.set_card(index(number))
        return before

    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: len(cards),
        "current_device": index,
        "set_device": lambda device: native.set_card(index(device)),
        "_exchange_device": exchange,
        "_maybe_exchange_device": exchange,
        "get_device_properties": lambda device=None: cards[index(device)],
        "get_arch_list": lambda: ["sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"],
        "is_bf16_supported": lambda including_emulation=True: including_emulation or cards[index()].major >= 8,
        "current_stream": Stream,
        "default_stream": Stream,
        "stream": contextlib.nullcontext,
        "synchronize": lambda device=None: None,
        "is_current_stream_capturing": lambda: False,
    }


def _memory_functions(native, cards, index):
    fractions = [1.0] * len(cards)
    native.empty_cache.restype = native.reset_peak.restype = None

    def reader(function):
        function.restype = ctypes.c_int64
        return lambda device=None: function(index(device))

    def set_fraction(fraction, device=None):
        if not isinstance(fraction, float):
            raise TypeError("Invalid type for fraction argument, must be `float`")
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        fractions[index(device)] = fraction
        native.allow(index(device), ctypes.c_int64(int(fraction * cards[index(device)].total_memory)))

    free = reader(native.card_free)
    return {
        "mem_get_info": lambda device=None: (free(device), cards[index(device)].total_memory),
        "memory_allocated": reader(native.card_allocated),
        "memory_reserved": reader(native.card_reserved),
        "max_memory_allocated": reader(native.card_peak),
        "max_memory_reserved": reader(native.card_peak_reserved),
        "reset_peak_memory_stats": lambda device=None: native.reset_peak(index(device)),
        "set_per_process_memory_fraction": set_fraction,
        "get_per_process_memory_fraction": lambda device=None: fractions[index(device)],
        "empty_cache": native.empty_cache,
        "ipc_collect": lambda: None,
    }


def _teach_storages(native):
    """The CPU build's storages cannot be made or resized on `cuda`."""

    def new(cls, *given, device=None, **named):
        if device is not None and torch.device(device).type == "cuda":
            return torch.empty(*given or (0,), dtype=torch.uint8, device=device).untyped_storage()
        return torch._C.StorageBase.__new__(cls, *given, **named, **({} if device is None else {"device": device}))

    def resize(storage, size):
        if not storage.is_cuda:
            return torch._C.StorageBase.resize_(storage, size)
        torch.empty(size, dtype=torch.uint8, device=storage.device)  # Raises if there is no room, which ctypes cannot.
        native.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new), resize
