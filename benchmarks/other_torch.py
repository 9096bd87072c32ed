"""Trains GPT-2 and a ResNet with one worker on another Python and torch, and compares with plain PyTorch.

micromamba create -y -p old -c conda-forge python=3.10 pytorch-cpu=2.1 'numpy<2' pip
old/bin/pip install ...    # what docs/machines.md lists for a worker
python -m benchmarks.other_torch old/bin/python
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from planner.protocol.credentials import Credentials
from tests.frontend.test_models import SHAPES, training
from tests.support import zoo
from tests.support.parity import adamw, compare, sgd
from tests.support.workers import Worker, cluster_of


def main(python):
    version = subprocess.check_output([python, "-c", "import torch; print(torch.__version__)"], text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        key = Path(folder, "cluster.key")
        Credentials.generate().save(key)
        with Worker(key, python=python) as other, Worker(key) as current:
            for name, optimizer in (("gpt2", sgd), ("resnet", sgd), ("mnist", adamw)):
                for stages, workers in ((1, [other]), (2, [other, current])):
                    case = zoo.CASES[name]
                    torch.manual_seed(0)
                    compare(
                        case.build().train(),
                        training(case, SHAPES),
                        cluster_of(workers),
                        plain_loop=training(case, SHAPES, 2 if case.accumulates else None),
                        optimizer=optimizer,
                        tolerance=1e-4,
                        stages=stages,
                        microbatch_size=2,
                    )
                    print(
                        f"{name}, {stages} stage(s), one on torch {version}: as plain torch {torch.__version__} to 1e-4"
                    )


if __name__ == "__main__":
    main(sys.argv[1])
