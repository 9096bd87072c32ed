"""Real profiles of GPT-2, and what the simulator predicts from them."""

import contextlib
import math
import statistics

import planner
from benchmarks.gpu.bench import check
from benchmarks.gpu.comparison import assert_ran_on_all
from benchmarks.gpu.workloads import bf16_autocast, default_gpt2, even_plan, sgd, size_for, step, tokens

TIME_ERROR = 0.15
MEMORY_MARGIN = 0.35
"""A predicted peak may be this much above the measured one, and never below it."""
WARMUP_STEPS, TIMED_STEPS = 3, 9


def measure(bench, model, batch, optimizer, cluster, name, microbatch_size):
    """A profile in which the device can run every layer. It goes to the output folder."""
    name = f"rehearsal-{name}" if bench.rehearsal else name
    options = {"optimizer": optimizer, "name": name, "microbatch_size": microbatch_size, "refresh": True}
    profile = planner.profile(model, (), batch, cluster, **options)
    bench.save_profile(profile)
    unfit = [profile.layers[index].name for timing in profile.timings for index in timing.unfit]
    assert not unfit, f"the device is held unfit for {unfit}; the warnings say why"
    return profile


@check(deadline_s=100)
def dropout_from_a_cpu_driver(bench):
    model, cluster = default_gpt2(bench), bench.cluster(1)
    assert model.config.attn_pdrop > 0
    optimizer, batch = sgd(model.parameters(), lr=0.01), tokens(model, 2, 64)
    profile = measure(bench, model, batch, optimizer, cluster, "gpt2-fp32", 2)
    with planner.parallelize(model, optimizer, cluster, plan=even_plan(profile, cluster, 2)) as pipe:
        losses = [step(model, optimizer, batch, contextlib.nullcontext()).item() for _ in range(8)]
        assert_ran_on_all(pipe)
    bench.report({"layers that are fit": len(profile.layers), "first loss": losses[0], "last loss": losses[-1]})
    assert all(map(math.isfinite, losses)) and losses[-1] < losses[0], f"the loss did not fall: {losses}"


def run(bench, plan, cluster, size):
    """The median time of a step under the plan, and each worker's peak of memory."""
    model = default_gpt2(bench).to(bench.device)
    optimizer, batch = size.optimizer(model.parameters()), tokens(model, size.rows, size.length, bench.device)
    timelines = []
    with planner.parallelize(model, optimizer, cluster, plan=plan) as pipe:
        for _ in range(WARMUP_STEPS + TIMED_STEPS):
            step(model, optimizer, batch, bf16_autocast(bench))
            timelines.append(pipe.timeline())
        assert_ran_on_all(pipe)
    # The first step's peak may be that of an earlier job in the same process.
    peaks = {name: max(timeline.memory_bytes[name] for timeline in timelines[1:]) for name in plan.devices}
    assert min(peaks.values()) > 0, f"the workers report peaks of {peaks}"
    return statistics.median(timeline.step_s for timeline in timelines[WARMUP_STEPS:]), peaks


@check(deadline_s=150)
def predictions(bench):
    size, clusters = size_for(bench), {"one stage": bench.cluster(1), "two stages": bench.cluster(2)}
    precision, microbatch_size = "bf16" if bench.has_bf16 else "fp32", size.rows // 2
    bench.report({"batch": f"{size}, {precision}"})
    model = default_gpt2(bench).to(bench.device)
    optimizer, batch = size.optimizer(model.parameters()), tokens(model, size.rows, size.length, bench.device)
    with bf16_autocast(bench):
        name = f"gpt2-{precision}-{size.rows}x{size.length}"
        profile = measure(bench, model, batch, optimizer, clusters["two stages"], name, microbatch_size)
    del model, optimizer
    for shape, cluster in clusters.items():
        bench.release_memory()
        plan = even_plan(profile, cluster, microbatch_size)
        step_s, peaks = run(bench, plan, cluster, size)
        ratio = plan.predicted.step_s / step_s
        bench.report({f"{shape}, ms": 1e3 * step_s, f"{shape}, predicted over measured": ratio})
        if len(plan.stages) == 1:  # The simulator does not know that two stages here take turns on one device.
            bench.target(abs(ratio - 1) <= TIME_ERROR, f"the step time of {shape} within {TIME_ERROR:.0%}")
        for worker, peak in peaks.items():
            where, ratio = f"peak of {worker} in {shape}", plan.predicted.memory_bytes[worker] / peak
            bench.report({f"{where}, GiB": peak / 2**30, f"{where}, predicted over measured": ratio})
            bench.target(1 <= ratio <= 1 + MEMORY_MARGIN, f"the {where} predicted 0 to {MEMORY_MARGIN:.0%} too high")
