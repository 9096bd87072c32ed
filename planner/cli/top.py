"""`planner top`"""

from __future__ import annotations

import contextlib
import time

from rich.live import Live

from planner.cli.options import CLUSTER, ClusterPath
from planner.cli.output import AsJson, print_json, results
from planner.errors import ConfigError

_REFRESH_S = 1.0


def top(cluster: ClusterPath = CLUSTER, as_json: AsJson = False) -> None:
    """Watch the devices, the links and the running job. It only reads. Off a terminal, it prints once."""
    from planner.spec.cluster import Cluster

    machines = Cluster.load(cluster)
    with results() as console, contextlib.suppress(KeyboardInterrupt):
        from planner.driver.watching import look
        from planner.report.top import top_view

        sight = look(machines)
        if as_json:
            print_json(console, {"jobs": [job.model_dump(mode="json") for job in sight.jobs], "others": sight.others})
        elif not console.is_terminal:
            console.print(top_view(*sight))
        else:
            with Live(top_view(*sight), console=console, auto_refresh=False) as live:
                while True:
                    time.sleep(_REFRESH_S)
                    with contextlib.suppress(ConfigError):  # It may gain a device, or be half typed.
                        machines = Cluster.load(cluster)
                    live.update(top_view(*look(machines)), refresh=True)
