"""Emulated GPUs: real `cuda` devices with limited memory, for torch's CPU build. See docs/contributing.md."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import platformdirs

HERE = Path(__file__).resolve().parent
MOST_CARDS, MOST_PROCESSES = 8, 4096
SLOT = struct.Struct(f"{1 + 2 * MOST_CARDS}q")
"""`Slot` of device.cpp."""


@contextlib.contextmanager
def machine(cards):
    """A machine with `cards`, such as "8.6:1024,6.1:768": the compute capability and the free MiB of each.

    Yields environment variables. All processes that are given them share the cards. PYTHONPATH is among them.
    """
    if not re.fullmatch(rf"\d+\.\d:\d+(,\d+\.\d:\d+){{0,{MOST_CARDS - 1}}}", cards):
        raise ValueError(
            f"{cards!r} names no cards. Give up to {MOST_CARDS} as CAPABILITY:MiB, as in 8.6:1024,6.1:768."
        )
    path = [str(HERE / "startup"), str(HERE.parents[2]), os.environ.get("PYTHONPATH")]
    with tempfile.NamedTemporaryFile(prefix="emulated-gpus-") as state:
        state.truncate(MOST_PROCESSES * SLOT.size)
        yield {
            "EMULATED_GPUS": cards,
            "EMULATED_GPUS_STATE": state.name,
            "EMULATED_GPUS_LIBRARY": str(_library()),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            # Or transformers downloads compiled CUDA kernels. A test of those can take this out.
            "USE_HUB_KERNELS": os.environ.get("USE_HUB_KERNELS", "0"),
        }


def peaks(variables):
    """For each process that has used a machine, alive or not, the most bytes that it ever reserved on each card.

    The keys are process ids. `torch.cuda.reset_peak_memory_stats` does not clear these peaks.
    """
    count = len(variables["EMULATED_GPUS"].split(","))
    slots = SLOT.iter_unpack(Path(variables["EMULATED_GPUS_STATE"]).read_bytes())
    return {pid: rest[MOST_CARDS : MOST_CARDS + count] for pid, *rest in slots if pid}


def _library():
    """device.cpp, compiled once for each version of it and of torch."""
    source, torch = HERE / "device.cpp", Path(importlib.util.find_spec("torch").origin).parent
    if (torch / "lib" / "libtorch_cuda.so").exists():
        raise RuntimeError(
            "Emulated GPUs need torch's CPU build, and this one is built for CUDA. Install the CPU build."
        )
    if not shutil.which("g++"):
        raise RuntimeError("Emulated GPUs are compiled with g++. Install it, and put it on PATH.")
    digest = hashlib.sha256(f"{source.read_text()}{torch}{importlib.metadata.version('torch')}".encode()).hexdigest()
    library = platformdirs.user_cache_path("planner-tests", ensure_exists=True) / f"emulated-gpu-{digest[:16]}.so"
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            includes = [f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"]
            links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-w", *includes, source, *links, "-o", partial]
            subprocess.run(command, check=True, timeout=600)
            partial.replace(library)
    return library
