"""Models that fit on no device. Prints Markdown. It needs root, 10 GiB of memory and 15 GB of disk.

python -m benchmarks.large [6GB 1.3GB declared head chunking splitting journal estimating]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.large import fitting, levers
from tests.support.testbed import Host, Testbed

EIGHT_BILLION = """
import torch, transformers

def build_model():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config).bfloat16()

def build_optimizer(model):
    return torch.optim.SGD(model.parameters())

def example_batch():
    tokens = torch.randint(128256, (4, 2048))
    return {"input_ids": tokens, "labels": tokens}
"""


def splitting():
    with Testbed([Host(name, 100e6, cpus=0.5) for name in "abcd"]) as bed:
        command = [sys.executable, "-m", "benchmarks.large.levers", "splitting", bed.start_workers()]
        bed.popen("a", command, env={"PLANNER_CACHE_DIR": str(bed.folder)}).wait(900)


def estimating():
    kinds = ["RTX 4090", "RTX 3090", "RTX 3060"]
    cluster = {
        "devices": [{"name": f"d{at}", "kind": kind} for at, kind in enumerate(kinds)],
        "default_link": {"kind": "1GbE"},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(EIGHT_BILLION)
        Path(folder, "cluster.json").write_text(json.dumps(cluster))
        began_s = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "planner", "solve", "--estimate"],
            cwd=folder,
            stdout=sys.stderr,
            check=True,
            timeout=600,
        )
    print(f"`planner solve --estimate` takes {time.monotonic() - began_s:.0f} s for Llama 3 8B on three cards.")


def main():
    others = {each.__name__: each for each in (levers.chunking, splitting, levers.journal, estimating)}
    names = sys.argv[1:] or [*fitting.CASES, *others]
    if unknown := set(names) - {*fitting.CASES, *others}:
        sys.exit(f"There is no case {min(unknown)}.\n\n{__doc__}")
    if sizes := [name for name in names if name in fitting.CASES]:
        print(f"| {' | '.join(fitting.COLUMNS)} |\n{'|---' * len(fitting.COLUMNS)}|")
    for size in sizes:
        print(f"| {' | '.join(fitting.run(size))} |", flush=True)
    for name in (name for name in names if name in others):
        others[name]()


if __name__ == "__main__":
    main()
