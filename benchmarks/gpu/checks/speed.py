"""One stage against eager PyTorch on the same device. They take turns, so that a change of clocks strikes both."""

import copy
import math
import statistics
import time

import planner
from benchmarks.gpu.bench import check
from benchmarks.gpu.comparison import assert_ran_on_all
from benchmarks.gpu.workloads import bf16_autocast, default_gpt2, size_for, step, tokens
from planner.worker.devices import open_device
from tests.support.parity import hand_plan

TARGET = 1.05
TURNS, STEPS_IN_A_TURN = 11, 4


@check(deadline_s=110)
def speed(bench):
    size, cluster = size_for(bench), bench.cluster(1)
    bench.report({"batch": f"{size}, {'bf16' if bench.has_bf16 else 'fp32'}"})
    model = default_gpt2(bench).to(bench.device)
    plain, batch = copy.deepcopy(model), tokens(model, size.rows, size.length, bench.device)
    ours, eager = ((each, size.optimizer(each.parameters())) for each in (model, plain))
    plan = hand_plan(model, batch, cluster, [["w0"]], microbatch_size=size.rows)

    def turn(pair):
        """The seconds of a step, and the last loss."""
        began_s = time.perf_counter()
        losses = [step(*pair, batch, bf16_autocast(bench)) for _ in range(STEPS_IN_A_TURN)]
        bench.wait()
        return (time.perf_counter() - began_s) / STEPS_IN_A_TURN, losses[-1].item()

    with planner.parallelize(*ours, cluster, plan=plan) as pipe:
        _, loss = turn(ours)
        bench.release_memory()
        _, eager_loss = turn(eager)
        # Their dropout masks differ.
        assert math.isclose(loss, eager_loss, rel_tol=0.05), f"the loss is {loss}, and eager's is {eager_loss}"
        pairs = [(turn(ours)[0], turn(eager)[0]) for _ in range(TURNS)]
        assert_ran_on_all(pipe)
        ratio = statistics.median(ours_s / eager_s for ours_s, eager_s in pairs)
        stage_ms, eager_ms = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
        bench.report({"stage, ms": stage_ms, "eager, ms": eager_ms, "stage over eager": ratio})
    bench.target(ratio <= TARGET, f"at most {TARGET} times eager's step")


@check(deadline_s=60)
def host_time(bench):
    from benchmarks.host_time import TARGET, ratio, tiny_layers

    device = open_device(str(bench.device))
    device.activate()
    for microbatches in (1, 4):
        over, eager_s = ratio(*tiny_layers(device, microbatches), device)
        where = f"{microbatches} micro-batch{'es' * (microbatches > 1)}"
        bench.report({f"eager with {where}, ms": 1e3 * eager_s, f"stage over eager with {where}": over})
        bench.target(over <= TARGET, f"at most {TARGET} times eager's time with {where}")
