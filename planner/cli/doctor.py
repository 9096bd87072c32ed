"""`planner doctor`"""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from planner.cli.output import AsJson, ProgressBars, print_json, results
from planner.errors import PlannerError, WorkerError

if TYPE_CHECKING:
    from rich.console import Console

    from planner.driver.session import Session
    from planner.protocol.link_messages import WorkerInfo
    from planner.spec.cluster import Cluster, DeviceSpec
    from planner.spec.profile import MeasuredLink

TOLERANCE = 1e-3
"""Unlike devices round differently, by far less than this."""
SLOW_BYTES_PER_S = 20e6 / 8
CLOCK_SKEW_S = 3600
_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


@dataclasses.dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: Literal["device", "link", "training"]
    subject: str
    status: Literal["ok", "warning", "problem"]
    text: str


def doctor(
    cluster: Annotated[Path, typer.Argument(help="The cluster to check.")] = Path("cluster.json"),
    timeout: Annotated[float, typer.Option(min=1, max=3600, help="Seconds to wait for a silent worker.")] = 10.0,
    train: Annotated[bool, typer.Option(help="Finish with a tiny training run.")] = True,
    as_json: AsJson = False,
) -> None:
    """Check every device and link, and say what to fix."""
    from planner.spec.cluster import Cluster

    loaded = Cluster.load(cluster)
    with results() as console:
        with ProgressBars() as progress:
            findings = examine(loaded, timeout, train, progress)
        healthy = all(finding.status != "problem" for finding in findings)
        if as_json:
            print_json(console, {"ok": healthy, "findings": [dataclasses.asdict(finding) for finding in findings]})
        else:
            show_findings(console, findings)
    if not healthy:
        raise typer.Exit(1)


def examine(
    cluster: "Cluster",
    timeout_s: float,
    train: bool,
    progress: Callable[[str, int, int], None],
    *,
    busy_is_fine: bool = False,
) -> list[Finding]:
    """Check devices, links and training. A device that fails is left out after that, so one run finds everything."""
    from planner.profiling.links import measure_links
    from planner.protocol.dial import BusyError

    progress("Calling workers", 0, 1)
    session, failures = _open_the_rest(cluster, timeout_s)
    progress("Calling workers", 1, 1)
    findings = []
    for device in cluster.devices:
        if device.name in failures:
            fine = busy_is_fine and isinstance(failures[device.name], BusyError)
            text = "It serves a job, and was left to that." if fine else str(failures[device.name])
            findings.append(Finding("device", device.name, "ok" if fine else "problem", text))
        elif session is not None:
            findings += _check_device(device, session.workers[device.name], cluster)
    findings += _check_own_cards(cluster, failures)
    if session is None:
        return findings
    with session:
        try:
            findings += _check_links(measure_links(session, progress), session)
        except WorkerError as error:
            return [*findings, Finding("link", error.device or "", "problem", str(error))]
    if train:
        progress("Training a tiny model", 0, 1)
        findings.append(_check_training(session.cluster, list(session.workers)))
    return findings


def _open_the_rest(cluster: "Cluster", timeout_s: float) -> tuple["Session | None", dict[str, WorkerError]]:
    from planner.driver.joining import visit
    from planner.driver.session import Session

    failures = {name: error for name, error in visit(cluster, timeout_s).items() if error is not None}
    while len(failures) < len(cluster.devices):
        try:
            return Session.open(cluster.without(*failures), timeout_s=timeout_s), failures
        except WorkerError as error:
            if error.device is None:
                raise
            failures[error.device] = error
    return None, failures


def _check_device(device: "DeviceSpec", info: "WorkerInfo", cluster: "Cluster") -> list[Finding]:
    import time

    import torch

    from planner.driver.remedies import up_command
    from planner.protocol.libraries import unlike_versions, version_of
    from planner.spec.units import format_bytes

    free = format_bytes(info.free_memory_bytes)
    threads = f", {info.threads} thread{'s' * (info.threads > 1)}" if info.device_type == "cpu" else ""
    summary = f"{info.device} ({info.description}{threads}), {free} free, torch {info.torch_version}"
    if info.torch_version.split(".")[:2] != torch.__version__.split(".")[:2]:
        summary += f" (the driver has {torch.__version__}, so its stage will be checked against the driver's)"
    warnings = []
    if device.memory_bytes is not None and device.memory_bytes > info.free_memory_bytes:
        warnings.append(
            f"Its `memory` is {format_bytes(device.memory_bytes)}, but only {free} is free. "
            "Lower it, or stop what else runs there."
        )
    for name in unlike_versions(info):
        remedy = f"Run `{up_command(cluster, '--with', name)}`" if device.ssh else "Install the same there"
        warnings.append(f"It has {name} {info.libraries[name]}, and this machine {version_of(name)}. {remedy}.")
    if abs(skew_s := info.wall_clock_s - time.time()) > CLOCK_SKEW_S:
        warnings.append(f"Its clock is {abs(skew_s) / 3600:.0f} hours off. Training works, but set it for its logs.")
    return [
        Finding("device", device.name, "ok", summary),
        *(Finding("device", device.name, "warning", warning) for warning in warnings),
    ]


def _check_own_cards(cluster: "Cluster", failures: dict[str, WorkerError]) -> list[Finding]:
    """Report this machine's cards for which torch has no kernels. It is a problem only if the cluster uses one."""
    import torch

    from planner.spec.builds import why_no_kernels

    used = {device.device: device.name for device in cluster.devices if device.local}
    findings = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        name = used.get(f"cuda:{index}")
        card = torch.cuda.get_device_properties(index)
        built, integrated = torch.cuda.get_arch_list(), bool(card.is_integrated)
        reason = why_no_kernels(card.name, (card.major, card.minor), built, torch.__version__, integrated=integrated)
        if reason and reason not in str(failures.get(name or "", "")):
            findings.append(Finding("device", name or f"cuda:{index} here", "problem" if name else "warning", reason))
    return findings


def _check_links(links: "tuple[MeasuredLink, ...]", session: "Session") -> list[Finding]:
    from planner.spec.units import format_bandwidth, format_seconds

    by_ends = {(link.source, link.target): link for link in links}
    findings = []
    for first, second in itertools.combinations(dict.fromkeys(link.source for link in links), 2):
        there, back = by_ends[first, second], by_ends[second, first]
        subject = f"{first or 'driver'} to {second}"
        assert there.bandwidth_bytes_per_s and back.bandwidth_bytes_per_s
        text = (
            f"{format_bandwidth(there.bandwidth_bytes_per_s)}, {format_bandwidth(back.bandwidth_bytes_per_s)} back, "
            f"latency {format_seconds((there.latency_s + back.latency_s) / 2)}"
        )
        backend = next((name for pair, name in session.backends.items() if set(pair) == {first, second}), None)
        text += f", over {backend}, unencrypted" if backend else ""
        text += ", relayed by the driver, since neither can call the other" if there.relayed else ""
        if first and second and not backend and session.cluster.transport(first, second) != "tls":
            findings.append(Finding("link", subject, "warning", f"{text}, over TLS: torch.distributed failed."))
        elif min(there.bandwidth_bytes_per_s, back.bandwidth_bytes_per_s) < SLOW_BYTES_PER_S:
            findings.append(Finding("link", subject, "warning", f"{text}. That is slow: use a cable if you can."))
        else:
            findings.append(Finding("link", subject, "ok", text))
    return findings


def _check_training(cluster: "Cluster", chain: list[str]) -> Finding:
    from planner.frontend.scripts.selftest import train_briefly

    subject = ", ".join(chain)
    try:
        difference = train_briefly(cluster, chain)
    except PlannerError as error:
        return Finding("training", subject, "problem", str(error))
    if difference <= TOLERANCE:
        return Finding("training", subject, "ok", f"A tiny model trains as in plain PyTorch, to {difference:.1e}.")
    text = (
        f"A tiny model ends {difference:.1e} away from plain PyTorch. "
        "Check the devices one at a time to find the cause, and upgrade torch there."
    )
    return Finding("training", subject, "problem", text)


def show_findings(console: "Console", findings: list[Finding]) -> None:
    """Print a line for each finding, and a verdict."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    for _ in range(4):
        table.add_column(overflow="fold")
    for finding in findings:
        table.add_row(Text(finding.status, _STYLES[finding.status]), finding.check, finding.subject, finding.text)
    console.print(table)
    problems = sum(finding.status == "problem" for finding in findings)
    console.print(f"\n{problems} problem{'s' * (problems > 1)} to fix." if problems else "\nThe cluster is ready.")
