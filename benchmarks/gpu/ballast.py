"""Holds all of each card's memory but what a job is to have, until its input ends.

    python -m benchmarks.gpu.ballast MiB...

Two processes, a script and a worker, get their contexts on top of that, since an emulated card has none.
"""

import subprocess
import sys

import torch

PROCESSES = 2
PROBE = """
import sys, torch
card = int(sys.argv[1])
weight = torch.ones(64, 64, device=card)
(weight @ weight).sum().item()
print(torch.cuda.mem_get_info(card)[0] + torch.cuda.memory_reserved(card))
"""


def fill(card, room_bytes):
    free_bytes = torch.cuda.mem_get_info(card)[0]
    beside_a_context = int(subprocess.check_output([sys.executable, "-c", PROBE, str(card)], timeout=120))
    room_bytes += PROCESSES * (free_bytes - beside_a_context)
    if free_bytes < room_bytes:
        sys.exit(f"A card has {free_bytes >> 20} MiB free, and the job is to have {room_bytes >> 20}. Free the card.")
    return torch.empty(free_bytes - room_bytes, dtype=torch.uint8, device=card)


if __name__ == "__main__":
    held = [fill(card, int(mebibytes) * 2**20) for card, mebibytes in enumerate(sys.argv[1:])]
    print("full", flush=True)
    sys.stdin.read()
