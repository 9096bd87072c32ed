"""Common architectures, unedited, on three workers against plain PyTorch."""

import pytest
import torch

from planner.driver.replanning.sharing import plan_for
from tests.support import zoo
from tests.support.parity import compare

SHAPES = [(6, 6), (5, 9), (4, 7), (1, 5)]
"""Rows and length: equal by chance, not divisible by the micro-batch size, divisible, and a last batch of 1."""


def training(case, shapes, microbatch_size=None):
    def loop(model, optimizer):
        torch.manual_seed(2)
        losses = []
        for batch in [case.batch(*shape) for shape in shapes]:
            optimizer.zero_grad()
            rows = len(batch.get("labels", batch.get("target")))
            total = 0
            for start in range(0, rows, microbatch_size or rows):
                part = {k: v[start : start + microbatch_size] for k, v in batch.items()} if microbatch_size else batch
                loss = case.loss(model, part) * (min(microbatch_size or rows, rows - start) / rows)
                loss.backward()
                total += loss.detach()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(total)
        return losses

    return loop


@pytest.mark.parametrize("name", zoo.CASES)
def test_model_trains_as_in_plain_pytorch(name, cluster, monkeypatch):
    def deferring(*arguments):
        """Whatever this machine's timings favour, each way to run a backward is met."""
        plan = plan_for(*arguments)
        stages = (stage.model_copy(update={"defer": lag}) for stage, lag in zip(plan.stages, (None, 0, 2), strict=True))
        return plan.model_copy(update={"stages": tuple(stages)})

    monkeypatch.setattr("planner.driver.replanning.replanner.plan_for", deferring)
    case = zoo.CASES[name]
    torch.manual_seed(0)
    pipe, told = compare(
        case.build().train(),
        training(case, SHAPES),
        cluster(kind="test"),
        plain_loop=training(case, SHAPES, 2 if case.accumulates else None),
        tolerance=2e-5,
        stages=3,
        microbatch_size=2,
    )
    assert len(pipe.plan.stages) == 3
    assert not told


@pytest.mark.parametrize("masked", [False, True])
def test_a_routers_loss_is_that_of_the_whole_batch(masked, cluster):
    def batch(rows, length):
        ids = torch.randint(zoo.VOCAB, (rows, length))
        mask = (torch.arange(length) < torch.randint(2, length + 1, (rows, 1))).long()
        return {"input_ids": ids, "labels": ids} | ({"attention_mask": mask} if masked else {})

    sizes = {**zoo.MIXTRAL, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    case = zoo.Case(zoo.hf("MixtralForCausalLM", "MixtralConfig", **sizes), batch)
    torch.manual_seed(0)
    options = {"stages": 3, "microbatch_size": 2, "tolerance": 2e-5}
    pipe, told = compare(case.build().train(), training(case, SHAPES[:3]), cluster(kind="test"), **options)
    assert not told and pipe.plan.predicted.microbatches > 1
