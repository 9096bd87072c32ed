"""Races planner against DDP, FSDP2 and torch's pipelines on the test bed, which needs root. Prints Markdown.

python -m benchmarks.speed [--workloads gpt cnn albert lm lora mixed] [--beds equal uneven four wan 10 100] [--compile]

A bed that is a number is two equal hosts on a link of so many Mbit/s; `equal` is the same, unshaped.
"""

import argparse
import itertools
from pathlib import Path

from benchmarks.speed.beds import BEDS
from benchmarks.speed.chart import chart
from benchmarks.speed.race import RIVALS, record, run
from benchmarks.speed.workloads import WORKLOADS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--beds", nargs="+", default=list(BEDS))
    parser.add_argument("--loops", nargs="+", choices=["batch", "calls", "reads", "trainer"], help="all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="give the rivals torch.compile")
    parser.add_argument("--chart", type=Path, help="draw the first workload over the link speeds among the beds")
    parser.add_argument("--record", type=Path, help="write each plan and measured step here, for `planner report`")
    options = parser.parse_args()
    names = [*RIVALS, "planner", "Limit"]
    columns = ["Workload", "Loop", "Hosts", *names, "Over the best rival", "Share of the limit"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    sweep = {}
    for workload, bed in itertools.product(options.workloads, options.beds):
        results = run(workload, bed, options.rounds, loops=options.loops, compiles=options.compile)
        for loop, seconds, facts, dropped in results:
            *others_s, own_s, limit_s = (each for name, each in seconds.items() if name not in dropped)
            shown = {name: f"({each:.2f})" if name in dropped else f"{each:.2f}" for name, each in seconds.items()}
            cells = [workload, loop, bed, *(shown.get(name, "") for name in names)]
            print(f"| {' | '.join(cells)} | {min(others_s) / own_s:.2f}x | {limit_s / own_s:.0%} |", flush=True)
            if options.record:
                record(options.record / f"{workload}-{loop}-{bed}", facts)
            if options.chart and workload == options.workloads[0] and (bed == "equal" or bed not in BEDS):
                sweep[bed] = seconds
                options.chart.write_text(chart(sweep))


if __name__ == "__main__":
    main()
