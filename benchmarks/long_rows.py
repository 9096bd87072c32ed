"""The longest row that trains on one emulated card, under plain PyTorch and under `planner launch`.

python -m benchmarks.long_rows [--up-to 2]

The script is a Trainer fine-tune with LoRA and gradient checkpointing, in bf16. Its Llama has the proportions of
Llama 3 8B at an eighth of the width, and four layers. Each run trains on ever longer rows, short ones first, until
one fails. The losses under planner are compared with those of plain PyTorch on a card that holds all its rows.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import emulated_gpu

CARD, LARGE_CARD = "8.6:1024", "8.6:16384"
WIDTH, VOCABULARY = 512, 128_256 // 8
SHORT = [16, 64]
PLAIN_LENGTHS = [round(2048 * 2 ** (step / 6)) for step in range(19)]
TIMES_AS_LONG = [2, 2.5, 3, 4, 6]
"""planner's rows, as multiples of the first that plain PyTorch fails on."""
TOLERANCE = 0.01
MIB = 2**20

SCRIPT = f"""
import json, os, sys
import peft, torch, transformers as hf

if not os.path.exists("base"):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size={VOCABULARY}, hidden_size={WIDTH}, intermediate_size={WIDTH * 7 // 2}, num_hidden_layers=4,
        num_attention_heads=4, num_key_value_heads=1, max_position_embeddings=131072,
    )
    hf.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained("base")
torch.manual_seed(0)
model = hf.AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16, device_map="cuda")
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
draw = torch.Generator().manual_seed(1)
rows = [torch.randint(8, (length,), generator=draw) for length in json.loads(sys.argv[1])]  # Few words: it learns.
arguments = hf.TrainingArguments(
    "out", per_device_train_batch_size=1, num_train_epochs=1, learning_rate=3e-3, lr_scheduler_type="constant",
    bf16=True, gradient_checkpointing=True, train_sampling_strategy="sequential", logging_steps=1, report_to=[],
)
trainer = hf.Trainer(model, arguments, train_dataset=[{{"input_ids": row, "labels": row}} for row in rows])
try:
    trainer.train()
finally:
    trainer.save_model("trained")
    with open("losses.json", "w") as file:
        json.dump([entry["loss"] for entry in trainer.state.log_history if "loss" in entry], file)
"""


def train(folder, card, lengths, *launcher, verbose):
    """The loss of each row that trained, and the most that the script's own process ever had of the card."""
    (result := folder / "losses.json").unlink(missing_ok=True)
    command, log = [sys.executable, *launcher, "train.py", json.dumps(lengths)], folder / "log.txt"
    with emulated_gpu.machine(card) as variables, log.open("w") as output:
        env = os.environ | variables | {"PLANNER_CACHE_DIR": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=subprocess.STDOUT) as process:
            try:
                process.wait(3600)
            finally:
                process.kill()
        peak_bytes = emulated_gpu.peaks(variables).get(process.pid, [0])[0]
    said = log.read_text()
    if verbose:
        print(said)
    if not result.exists() or (process.returncode and not ("OutOfMemoryError" in said or "InfeasibleError" in said)):
        raise SystemExit(f"The script failed, and not for lack of memory:\n{said[-4000:]}")
    return json.loads(result.read_text()), peak_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--verbose", action="store_true", help="Print what each run of the script printed.")
    parser.add_argument(
        "--up-to", type=float, default=math.inf, metavar="TIMES", help="Times as long as plain's, at most."
    )
    options = parser.parse_args()
    verbose, multiples = options.verbose, [times for times in TIMES_AS_LONG if times <= options.up_to]
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("train.py").write_text(SCRIPT)
        lengths = SHORT + PLAIN_LENGTHS
        count = len(train(folder, CARD, lengths, verbose=verbose)[0])
        plain, too_long = lengths[count - 1 : count + 1]
        print(f"On a card of {CARD.partition(':')[2]} MiB, plain PyTorch trains {plain} tokens, and not {too_long}.")

        lengths = SHORT + [round(times * too_long) for times in multiples]
        losses, peak_bytes = train(folder, CARD, lengths, "-m", "planner", "launch", verbose=verbose)
        lengths, failed = lengths[: len(losses)], lengths[len(losses) :]
        refusal = f"and refuses {failed[0]}" if failed else "the longest that was tried"
        print(f"planner trains {lengths[-1]} tokens, {refusal}: at least {lengths[-1] / too_long:.2f} times as many.")
        limit_bytes = 2 * WIDTH * VOCABULARY + 64 * MIB
        print(
            f"The driver's peak on the card is {peak_bytes / MIB:.1f} MiB; the largest weight and 64 MiB are "
            f"{limit_bytes / MIB:.1f} MiB."
        )

        expected, _ = train(folder, LARGE_CARD, lengths, verbose=verbose)
        error = max(abs(found / wanted - 1) for found, wanted in zip(losses, expected, strict=True))
        print(f"The loss falls from {losses[0]:.3f} to {losses[-1]:.3f}, within {error:.1e} of that on a large card.")
    if error > TOLERANCE or lengths[-1] < 2 * too_long or peak_bytes >= limit_bytes:
        raise SystemExit("A target is missed: the same losses, twice the length, and a driver within its limit.")


if __name__ == "__main__":
    main()
