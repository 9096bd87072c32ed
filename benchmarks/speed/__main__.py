"""Races planner against DDP, FSDP2 and torch's pipelines on the test bed, which needs root. Prints Markdown.

python -m benchmarks.speed [--workloads gpt cnn albert lm lora mixed] [--beds equal uneven four wan 10 100] [--compile]

A bed that is a number is two equal hosts on a link of so many Mbit/s; `equal` is the same, unshaped.

A ratio is the median of the rounds' ratios. The best rival may be one in brackets, which took no turns.

`--near-best` races only against a row's leaders, as its last race left them in `build/`.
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
    parser.add_argument("--near-best", action="store_true", help="leave out the rivals that are known to be behind")
    parser.add_argument("--compile", action="store_true", help="give the rivals torch.compile")
    parser.add_argument("--chart", type=Path, help="draw the first workload over the link speeds among the beds")
    parser.add_argument("--record", type=Path, help="write each plan and measured step here, for `planner report`")
    options = parser.parse_args()
    names = [*RIVALS, "planner", "Limit"]
    columns = ["Workload", "Loop", "Hosts", *names, "Over the best rival", "Share of the limit", "Over calls"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    sweep = {}
    for workload, bed in itertools.product(options.workloads, options.beds):
        how = {"loops": options.loops, "compiles": options.compile, "near_best": options.near_best}
        results, leads = run(workload, bed, options.rounds, **how), {}
        for loop, seconds, facts, dropped, lead in results:
            *_, own_s, limit_s = seconds.values()
            shown = {name: f"({each:.2f})" if name in dropped else f"{each:.2f}" for name, each in seconds.items()}
            cells = [workload, loop, bed, *(shown.get(name, "") for name in names)]
            # The loops run one after the other, so they are compared through the rivals' turns.
            leads[loop] = lead
            to_calls = f"{leads[loop] / leads['calls']:.2f}x" if "calls" in leads and loop != "calls" else ""
            cells += [
                f"{min([lead, *(seconds[name] / own_s for name in dropped)]):.2f}x",
                f"{limit_s / own_s:.0%}",
                to_calls,
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
            if options.record:
                record(options.record / f"{workload}-{loop}-{bed}", facts)
            if options.chart and workload == options.workloads[0] and (bed == "equal" or bed not in BEDS):
                sweep[bed] = seconds
                options.chart.write_text(chart(sweep))


if __name__ == "__main__":
    main()
