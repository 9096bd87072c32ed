"""Starts the process that runs the checks, and its workers, and outlives them. It imports no torch."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time

from benchmarks.gpu.results import LOG, Outcome
from planner.protocol.credentials import Credentials
from tests.support.workers import ROOT, Worker, cluster_of

WORKERS = 2


class DriverLost(Exception):
    """The process that runs the checks crashed, hung or could not start."""


def environment(card, scratch):
    """Shows only the card under test, as `cuda:0`: the Trainer would spread the plain run over all that it sees."""
    return {
        "CUDA_VISIBLE_DEVICES": card,
        "PLANNER_CACHE_DIR": str(scratch / "cache"),
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }


class Driver:
    """A `benchmarks.gpu.driver` and its listening workers. They serve one check after another, while `usable`."""

    def __init__(self, cards, scratch):
        self.usable = True
        self._cards, self._scratch = cards, scratch
        self._env = environment(cards[0], scratch)
        if not (key := scratch / "cluster.key").exists():
            Credentials.generate().save(key)
        options = ("--device", "cuda:0", "--cache-limit", "0")
        self._workers = [Worker(key, options=options, env=self._env) for _ in range(WORKERS)]
        self._logged = [0] * WORKERS
        self._log = (scratch / LOG).open("a", buffering=1)
        self._messages = queue.SimpleQueue()
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
        for worker in self._workers:
            # A process that is stuck in the GPU's driver may not die at once.
            with contextlib.suppress(AssertionError, subprocess.TimeoutExpired):
                worker.kill()
        self._copy_workers_logs()
        self._log.close()

    def start(self, timeout_s):
        """Start all processes side by side, and return the driver's greeting: the machine and the checks."""
        for worker in self._workers:
            worker.start(wait=False)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.gpu.driver", str(self._scratch)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | self._env,
            text=True,
            start_new_session=True,
        )
        threading.Thread(target=self._listen, daemon=True).start()
        greeting = self._receive(time.monotonic() + timeout_s)
        if "error" in greeting:
            raise DriverLost(greeting["error"])
        try:
            for worker in self._workers:
                worker.wait_until_ready()
        except RuntimeError:
            raise DriverLost("A worker did not start; the log says why.") from None
        self._send(
            cluster=cluster_of(self._workers, device="cuda:0"),
            cards=self._cards,
            all_cards=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        return greeting

    def run(self, name, timeout_s):
        """The outcome of one check, with the figures that it gave before any crash."""
        print(f"\n===== {name} =====", file=self._log)
        began_s, outcome = time.monotonic(), Outcome()
        self._send(check=name)
        try:
            while "status" not in (message := self._receive(began_s + timeout_s)):
                outcome.figures |= message.get("figures", {})
                outcome.warnings += message.get("warnings", [])
        except DriverLost as error:
            message = {"status": "failed", "reason": str(error), "usable": False}
        outcome.status, outcome.reason, self.usable = message["status"], message["reason"], message["usable"]
        outcome.seconds = round(time.monotonic() - began_s, 1)
        self._copy_workers_logs()
        return outcome

    def _send(self, **message):
        with contextlib.suppress(BrokenPipeError):  # The next receive reports it.
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def _listen(self):
        for line in self._process.stdout:
            with contextlib.suppress(ValueError):  # A site hook may print before the driver can redirect its output.
                self._messages.put(json.loads(line))
        self._messages.put(None)

    def _receive(self, deadline):
        try:
            message = self._messages.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            self._process.send_signal(signal.SIGUSR1)
            time.sleep(0.5)
            raise DriverLost("It ran past its deadline; the log has each thread's stack.") from None
        if message is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            raise DriverLost(f"Its process ended with status {self._process.returncode}; see the log.")
        return message

    def _copy_workers_logs(self):
        for index, worker in enumerate(self._workers):
            if news := worker.log[self._logged[index] :]:
                print(f"----- worker w{index} -----\n{news.rstrip()}", file=self._log)
                self._logged[index] += len(news)
