"""Importing a module registers its checks. They run in this order, so that the longest are last."""

# ruff: noqa: F401, I001
from benchmarks.gpu.checks import parity, trainer, faults, memory, speed, profiles, suite, fine_tunes
