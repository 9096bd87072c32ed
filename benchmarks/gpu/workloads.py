"""The models, batches and plans that the checks share. Nothing is downloaded, and nothing is solved."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import planner
from planner.spec.plan import Plan, PlannedStage, Predicted, SolverResult

SMALL = {"vocab_size": 256, "n_positions": 64, "n_embd": 64, "n_head": 2, "n_layer": 2}
SMALL |= {"bos_token_id": 0, "eos_token_id": 0}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}

adamw = functools.partial(torch.optim.AdamW, lr=1e-4)
sgd = functools.partial(torch.optim.SGD, lr=1e-3)


class Size(NamedTuple):
    rows: int
    length: int
    optimizer: Callable

    def __str__(self):
        return f"{self.rows} x {self.length} tokens, {self.optimizer.func.__name__}"


_SIZE_BY_FREE_GIB = {40: Size(8, 1024, adamw), 18: Size(4, 512, adamw), 9: Size(4, 256, sgd), 0: Size(2, 128, sgd)}
"""A worker and an eager run must fit side by side. Each keeps about 1.5 MB for a token."""


def size_for(bench):
    """The batch and optimizer with which GPT-2 suits the device."""
    if bench.rehearsal:
        return Size(4, 32, adamw)
    return next(size for least_gib, size in _SIZE_BY_FREE_GIB.items() if bench.free_bytes() >= least_gib * 2**30)


def gpt2(**config):
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(**config)).train()


def default_gpt2(bench):
    """GPT-2 (124M) with random weights and its default dropout. A rehearsal shrinks it."""
    return gpt2(**SMALL) if bench.rehearsal else gpt2()


def tokens(model, rows, length, device="cpu", seed=0):
    ids = torch.randint(model.config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(seed))
    ids = ids.to(device)
    return {"input_ids": ids, "labels": ids.clone()}


def bf16_autocast(bench):
    """Autocast to bf16, where the device has it."""
    return torch.autocast(bench.device.type, torch.bfloat16, enabled=bench.has_bf16)


def step(model, optimizer, batch, autocast):
    optimizer.zero_grad()
    with autocast:
        loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    return loss.detach()


def even_plan(profile, cluster, microbatch_size):
    """A plan that gives each device equally many layers, with the simulator's predictions."""
    cluster, layers = planner.Cluster.load(cluster), len(profile.layers)
    count = len(cluster.devices)
    stages = [
        PlannedStage(devices=[device.name], layers=(layers * index // count, layers * (index + 1) // count))
        for index, device in enumerate(cluster.devices)
    ]
    plan = Plan(
        microbatch_size=microbatch_size,
        schedule="1f1b",
        stages=stages,
        predicted=Predicted(step_s=1, memory_bytes={}),
        solver=SolverResult(status="edited", gap=1, seconds=0),
        profile=profile,
        cluster=cluster,
    )
    return simulated(plan)


def simulated(plan):
    """The plan with the simulator's step time and memory."""
    timeline = planner.simulate(plan)
    return plan.model_copy(update={"predicted": Predicted(step_s=timeline.step_s, memory_bytes=timeline.memory_bytes)})
