"""Importing a module registers its checks. They run in this order, so that the longest are last.

- `parity_*`, `trainer_*`: a small GPT-2 trains on two stages as it does plainly, to 0.1% of each tensor's norm in fp32,
  5% in bf16 and 1% in fp16, where `GradScaler` must skip a step that overflows.
- `killed_worker`, `device_side_assert`, `out_of_memory*`: training ends with the undisturbed weights, or in a
  `WorkerError` with a true checkpoint.
- `speed`, `host_time`: one stage takes at most 1.05 times eager's step, at the median of 11 turns.
- `dropout_from_a_cpu_driver`: the card is found fit for every layer of a GPT-2 that sits on the CPU.
- `predictions`: one stage's step is predicted within 15%, and each peak of memory 0 to 35% too high.
- `cuda_tests`: `tests/test_cuda.py` passes.
- `fine_tune_*`: an unedited Trainer script finishes on a card that is nearly full, with no recovery. Losses are within
  0.1% of a plain run's, and saved tensors within 3.2% of their norms; in bf16, 2% and 14%. The script's own peak stays
  under its largest weight plus 64 MiB.

To add one, decorate a function of `bench` with `@check(deadline_s=60)`. Any exception fails it, and so does a recovery
unless it calls `bench.take_recoveries()`. `bench.report` keeps figures, and `bench.target` judges one, but not in a
rehearsal. Use `bench.device` and given plans, so that it needs no solver, and raise `Skip` where a device cannot do it.
"""

# ruff: noqa: F401, I001
from benchmarks.gpu.checks import parity, trainer, faults, memory, speed, profiles, suite, fine_tunes
