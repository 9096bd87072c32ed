"""The scripts in `jobs/`, which follow their libraries' tutorials: under `planner launch`, and with one added line."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.libraries import runs
from tests.libraries.runs import BF16, BF16_WEIGHTS, FLOAT32
from tests.support.device import ON_A_CARD


@dataclass(frozen=True)
class Job:
    command: str
    models: tuple[str, ...] = ("trainer.model",)
    """What the added line parallelizes. The first is trained."""
    before: str = "trainer.train()"
    share: float = FLOAT32
    told: tuple[str, ...] = ()
    """A pattern for each warning that is due."""
    captures: int = 1
    """The most that it may need: one for each kind of call, however many steps it takes."""


WHOLE_GRAPH = ("`index_select`.*whole",)
JOBS = {
    "sft": Job("sft.py", share=BF16),
    "qlora-bitsandbytes": Job("qlora.py bitsandbytes", share=BF16_WEIGHTS),
    "qlora-torchao": Job("qlora.py torchao", share=BF16),
    "adamw-8bit": Job("adamw_8bit.py"),
    "dpo-lora": Job("dpo.py lora", share=BF16, captures=2),
    "dpo-reference": Job("dpo.py reference", ("trainer.model", "trainer.ref_model"), share=BF16, captures=2),
    "grpo": Job("grpo.py", share=BF16, captures=3),
    "seq2seq": Job("seq2seq.py", captures=11),
    "peft-generate": Job("peft_generate.py", ("model",), "for step", captures=5),
    "sentence-transformers": Job("embeddings.py", ("model",), "trainer = ", captures=3),
    "detr": Job("detr.py", told=("runs in 3 pieces",), captures=3),
    "graph-nodes": Job("graph.py nodes", ("model",), "model.train()", told=WHOLE_GRAPH, captures=2),
    "graph-batches": Job("graph.py graphs", ("model",), "model.train()", told=WHOLE_GRAPH, captures=2),
    # The first call sets `config.problem_type`, which costs a capture.
    "accelerate-before-prepare": Job("accelerated.py", ("model",), "model, optimizer, ", captures=3),
    "accelerate-after-prepare": Job("accelerated.py", ("model",), "model.train()", captures=3),
    "lightning": Job("lit.py", ("model",), "trainer.fit", captures=2),
    "diffusers": Job("diffusion.py", ("unet",), "unet.train()"),
    # The first call installs hooks, which costs a capture.
    "llava": Job("llava.py", told=("`masked_scatter`.*whole",), captures=2),
}
LINES_ON_A_CARD = (
    "sft",
    "qlora-bitsandbytes",
    "dpo-reference",
    "peft-generate",
    "accelerate-after-prepare",
    "lightning",
)
"""On a card, the others are only launched, for the sake of time."""


@pytest.mark.parametrize(
    ("name", "way"),
    [
        (name, way)
        for name in JOBS
        for way in ("launch", "line")
        if (name, way) != ("accelerate-after-prepare", "launch")
        if way == "launch" or name in LINES_ON_A_CARD or not ON_A_CARD
    ],
)
def test_job(name, way, machines, tmp_path):
    job = JOBS[name]
    script, *arguments = job.command.split()
    script = Path(__file__).parent / "jobs" / script
    plain = runs.plainly(script, arguments, tmp_path / "plain")
    if way == "launch":
        run = runs.launched(script, arguments, tmp_path / way, machines)
    else:
        run = runs.with_a_line(script, arguments, tmp_path / way, machines, models=job.models, before=job.before)
    runs.assert_same_run(run, plain, job.models[0], job.share)
    assert [len(pipe.plan.stages) for pipe in run.pipes] == [2] * len(job.models)
    assert len(run.told) == len(job.told) and all(map(re.search, job.told, run.told)), run.told
    assert run.captures <= job.captures
    if (name, way) == ("grpo", "launch"):
        assert [len(pipe.plan.stages) for pipe in run.early] == [2], "the first samples come from the workers"
