"""Races a deep, narrow model on one CPU worker against eager PyTorch, so that Python is all the cost, as on a GPU.

    python -m benchmarks.overhead [--layers 32] [--deeper] [--rounds 10] [--tokens 32]

The model is a Llama of width 32 with LoRA. A step is 8 calls of one row, each loss read, then clipping and AdamW. The
two take turns, with one thread each. The driver's time for a call is an eighth of its processor time in a whole step.
`--deeper` also trains ten times the layers. The exit status is 1 if a target is missed, or if the results differ.
"""

import argparse
import copy
import statistics
import time
from typing import NamedTuple

import peft
import psutil
import torch
import transformers

import planner

LAYERS, WIDTH, VOCABULARY, LENGTH, CALLS = 32, 32, 256, 16, 8
CLUSTER = {"devices": [{"name": "cpu0", "threads": 1}]}
WARM_UP = 2
STEP_SPEED, TOKEN_SPEED, CALL_S, GROWTH = 1.2, 1.0, 0.005, 2.0


def deep_narrow_model(layers=LAYERS):
    """The model, in training mode. It has no dropout, so a pipeline's results equal the plain ones."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
    )
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).train()


def optimizer_for(model):
    return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)


def rows(seed=0):
    """The batches of one step, of one row each."""
    return torch.randint(3, VOCABULARY, (CALLS, 1, LENGTH), generator=torch.Generator().manual_seed(seed)).unbind()


def step(model, optimizer, batches):
    """Take one optimizer step, and return its losses."""
    losses = []
    for batch in batches:
        loss = model(input_ids=batch, labels=batch).loss
        (loss / len(batches)).backward()
        losses.append(loss.item())
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return losses


def generate(model, tokens):
    """So many greedy tokens after a prompt of one row."""
    prompt = rows()[0]
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths).tolist()


class Times(NamedTuple):
    """Seconds for one piece of work: on the clock, and of the processor in this process and in the workers."""

    wall_s: float
    own_s: float
    workers_s: float


def _clocks():
    workers_s = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
    return Times(time.perf_counter(), time.process_time(), workers_s)


def _timed(work):
    """A function's times and its result. Reading the workers' clocks is left out of this process's."""
    before = _clocks()
    result = work()
    wall_s, own_s = time.perf_counter() - before.wall_s, time.process_time() - before.own_s
    return Times(wall_s, own_s, _clocks().workers_s - before.workers_s), result


def race(plain, piped, rounds, pieces):
    """The times of two functions for each of their `pieces`, taken in turns, and the last result of each.

    A worker may still be stepping when its driver has returned, so its time is counted through the rival's turn too.
    """
    turns = [(_timed(piped), _timed(plain)) for _ in range(WARM_UP + rounds)][WARM_UP:]
    ours, theirs = ([times for times, _ in side] for side in zip(*turns, strict=True))
    workers_s = sum(times.workers_s for times in ours + theirs) / rounds
    medians = [[statistics.median(column) for column in list(zip(*side, strict=True))[:2]] for side in (theirs, ours)]
    found = [Times(*(s / pieces for s in (*own, rest))) for own, rest in zip(medians, (0.0, workers_s), strict=True)]
    return found, [result for _, result in turns[-1]]


def _show(what, plain, piped):
    cells = (f"{1e3 * seconds:.2f}" for seconds in (plain.wall_s, piped.wall_s, plain.own_s, *piped[1:]))
    print(f"| {what} | {plain.wall_s / piped.wall_s:.2f}x | {' | '.join(cells)} |", flush=True)


def measure(layers, rounds, tokens):
    """Print the rows for one depth. Returns the driver's time for a call, and the targets that were missed."""
    plain = deep_narrow_model(layers)
    piped, batches, missed = copy.deepcopy(plain), rows(), []
    theirs, ours = optimizer_for(plain), optimizer_for(piped)
    with planner.parallelize(piped, ours, CLUSTER, calls_per_step=CALLS):
        steps, losses = race(lambda: step(plain, theirs, batches), lambda: step(piped, ours, batches), rounds, 1)
        _show(f"A step, {layers} layers", *steps)
        _show(f"A call, {layers} layers", *(Times(*(seconds / CALLS for seconds in each)) for each in steps))
        missed += ["the step's speed"] * (steps[0].wall_s < STEP_SPEED * steps[1].wall_s)
        missed += ["equal losses"] * (not torch.allclose(*map(torch.tensor, losses), rtol=1e-3))
        if tokens:
            plain.eval(), piped.eval()
            each, texts = race(lambda: generate(plain, tokens), lambda: generate(piped, tokens), rounds, tokens)
            _show(f"A token, {layers} layers", *each)
            missed += ["a token's speed"] * (each[0].wall_s < TOKEN_SPEED * each[1].wall_s)
            missed += ["equal tokens"] * (texts[0] != texts[1])
    return steps[1].own_s / CALLS, missed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--deeper", action="store_true", help="also train ten times the layers")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=32, help="the tokens of one generate(), or 0 for none")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| | Speed | Plain, ms | planner, ms | Processor: plain, ms | The driver, ms | The worker, ms |")
    print("|---|---|---|---|---|---|---|")
    call_s, missed = measure(args.layers, args.rounds, args.tokens)
    missed += ["the driver's time for a call"] * (call_s >= CALL_S)
    if args.deeper:
        deeper_s, also = measure(10 * args.layers, args.rounds, 0)
        print(f"\nAt ten times the layers, the driver takes {deeper_s / call_s:.2f}x as long for a call.")
        missed += also + ["the driver's growth"] * (deeper_s > GROWTH * call_s)
    raise SystemExit(f"Missed: {', '.join(dict.fromkeys(missed))}." if missed else 0)


if __name__ == "__main__":
    main()
