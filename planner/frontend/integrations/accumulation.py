"""Asks the trainer that is calling the model how many calls make a step."""

from __future__ import annotations

import inspect
import sys
import traceback
from typing import Any

from planner.frontend.integrations.trainer_loop import reads_each_loss


def loop_of_trainer() -> dict[str, Any]:
    """The keys of a profile that describe the loop, as far as Hugging Face's Trainer, Lightning or accelerate know."""
    transformers = sys.modules.get("transformers.trainer")
    lightnings = filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning")))
    fitting = tuple(each.Trainer for each in lightnings)
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        owner = frame.f_locals.get("self") if frame.f_code.co_name in ("train", "fit") else None
        if transformers and isinstance(owner, transformers.Trainer):
            calls = owner.args.gradient_accumulation_steps
            return {"calls_per_step": calls, "reads_loss": calls > 1 and reads_each_loss(owner)}
        if isinstance(owner, fitting):
            return {"calls_per_step": owner.accumulate_grad_batches}
    state = sys.modules.get("accelerate.state")
    return {"calls_per_step": state.GradientState().num_steps} if state else {}
