"""`planner launch` as the tasks of one job on loopback, with the variables that Kubeflow or a SkyPilot job sets."""

import contextlib
import os
import socket
import subprocess
import sys

from tests.support import warm


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


@contextlib.contextmanager
def launched_tasks(folder, size, flags, env=os.environ):
    """The processes, by rank. Each writes to the file `rank-N` in the folder."""
    job = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    with contextlib.ExitStack() as stack:
        tasks = []
        for rank in range(size):
            own = {name: str(value) for name, value in (job | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            log = stack.enter_context((folder / f"rank-{rank}").open("w"))
            command = [sys.executable, "-m", "planner", "launch", *flags.split()]
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            tasks.append(warm.Popen(command, cwd=folder, env={**env, **own}, start_new_session=True, **streams))
            stack.callback(tasks[-1].wait, 30)
            stack.callback(tasks[-1].kill)
        yield tasks
