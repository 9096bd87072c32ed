"""Measures the link between two local CPU workers over each transport, as the profiler does. Prints Markdown.

python -m benchmarks.transport
"""

import statistics

from planner.driver.session import Session
from planner.profiling.links import measure_links

ROUNDS = 3


def main():
    found = {"tls": [], "torch.distributed": []}
    for transport in [*found] * ROUNDS:
        cluster = {"devices": [{"name": "cpu", "threads": 1, "count": 2}], "default_link": {"transport": transport}}
        with Session.open(cluster) as session:
            found[transport] += [link for link in measure_links(session) if link.source and link.target]
    print("| Transport | Gbit/s | Processor time at each end, s for 1 GB |\n|---|---|---|")
    for transport, links in found.items():
        rate = statistics.median(link.bandwidth_bytes_per_s for link in links)
        cpu_s = statistics.median(link.cpu_s_per_byte for link in links)
        print(f"| `{transport}` | {rate * 8e-9:.1f} | {cpu_s * 1e9:.2f} |")


if __name__ == "__main__":
    main()
