"""`planner up` and `planner down`"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from planner.cli.doctor import Finding, examine, show_findings
from planner.cli.options import CLUSTER
from planner.cli.output import ProgressBars, results, say
from planner.errors import ConfigError, WorkerError

if TYPE_CHECKING:
    from planner.hosts.cluster_file import ClusterFile

T = TypeVar("T")

Hosts = Annotated[
    list[str] | None,
    typer.Argument(metavar="[USER@]HOST...", help="As for ssh. By default, all that the cluster's file has."),
]
ClusterOption = Annotated[Path, typer.Option(help="The cluster's file.")]

_ASK_S, _CHECK_S = 300.0, 10.0


def up(
    hosts: Hosts = None,
    cluster: ClusterOption = CLUSTER,
    packages: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="PKG", help="Install one more library, and let jobs import it."),
    ] = None,
) -> None:
    """Install planner on other machines over SSH, start their workers, check them, and write cluster.json."""
    from planner.hosts import agent, software, ssh
    from planner.hosts.cluster_file import ClusterFile

    file, extras = ClusterFile(cluster), software.extras(packages or ())
    hosts = _chosen(hosts, file, "up")
    request = {"key": file.key().model_dump(), "extras": extras, "release": software.release()}
    wanted = software.libraries()

    def set_up(host: str) -> dict[str, Any]:
        setup = software.setup_for(software.Machine.model_validate(ssh.ask(host, "probe", _ASK_S)))
        needs, libraries = setup.request(), list(filter(setup.can_have, wanted))
        torch = f"its own torch {setup.own.version}" if setup.own else needs["torch"]["requirement"]
        if setup.note:
            say(f"Warning: {host}: {setup.note}")
        if lacking := [each for each in wanted if each not in libraries]:
            too_old = f"Its Python {setup.python.version.split()[0]} is too old for {', '.join(lacking)}"
            say(f"{host}: {too_old}. Layers that call their own kernels will run on the other devices.")
        say(f"{host}: setting up {', '.join(setup.devices)}, with {', '.join([torch, *libraries])}...")
        ports = {device: file.port_of(host, device) for device in setup.devices}
        return ssh.ask(host, "up", 2 * agent.INSTALL_S, ports=ports, libraries=libraries, **needs, **request)

    with results() as console:
        done = dict(_on_each(hosts, set_up))
        if not done:
            raise typer.Exit(1)
        for device in _own_gpus() if file.is_new else ():
            file.add_local(device)
        for host in (host for host in hosts if host in done):
            names = file.note(host, ssh.host_name(host), done[host]["ports"], done[host]["started"])
            console.print(f"{host}: {'started' if done[host]['started'] else 'already runs'} {', '.join(names)}")
            for words in done[host]["refused"].values():
                say(f"Warning: {host}: {words}\nLayers that call that library will run on the other devices.")
        machines = file.cluster()
        # Those that call in may be away, or a running job may hold the port that they call.
        machines = machines.without(*(device.name for device in machines.devices if device.inbound))
        try:
            with ProgressBars() as progress:  # Before the file is written, upon which a running job would take them.
                findings = examine(machines, _CHECK_S, False, progress, busy_is_fine=True)
        finally:
            file.save()
        failed = (host for host in hosts if host not in done)
        findings += [Finding("device", host, "problem", "It could not be set up; see above.") for host in failed]
        show_findings(console, findings)
        if any(finding.status == "problem" for finding in findings):
            raise typer.Exit(1)
        flag = "" if cluster == CLUSTER else f" --cluster {shlex.quote(str(cluster))}"
        console.print(f"Next: planner launch{flag} YOUR_SCRIPT.py", soft_wrap=True)


def down(
    hosts: Hosts = None,
    cluster: ClusterOption = CLUSTER,
    remove_weights: Annotated[
        bool, typer.Option("--remove-weights", help="Also delete the weights that the workers have cached.")
    ] = False,
) -> None:
    """Stop the workers that `planner up` started, and remove the key."""
    from planner.hosts import ssh
    from planner.hosts.cluster_file import ClusterFile
    from planner.report.wording import counted
    from planner.spec.units import format_bytes

    file = ClusterFile(cluster)
    hosts = _chosen(hosts, file, "down")
    with results() as console:
        done = dict(_on_each(hosts, lambda host: ssh.ask(host, "down", _ASK_S, remove_weights=remove_weights)))
        for host, answer in done.items():
            console.print(f"{host}: stopped {counted(answer['stopped'], 'worker')}, and left no key")
            if answer["weight_bytes"]:
                weights = f"{format_bytes(answer['weight_bytes'])} of cached weights"
                stay = f"{weights} stay in {answer['cache']}. `planner down --remove-weights` deletes them."
                console.print(f"{host}: {f'deleted {weights}' if remove_weights else stay}", soft_wrap=True)
        if done.keys() >= {*hosts, *file.hosts} and file.remove_key():
            console.print(f"Removed {file.key_path.name}. `planner up` makes a new key.")
    if len(done) < len(hosts):
        raise typer.Exit(1)


def _chosen(hosts: list[str] | None, file: ClusterFile, command: str) -> list[str]:
    from planner.hosts.ssh import check_destination

    if not (hosts or file.hosts):
        raise ConfigError(f"No host was named, and {file.path} lists none. Write `planner {command} desk.lan`.")
    return list(dict.fromkeys(map(check_destination, hosts or file.hosts)))


def _on_each(hosts: Sequence[str], work: Callable[[str], T]) -> Iterator[tuple[str, T]]:
    """Work on all hosts at once. One that fails is named, and the others go on."""
    from planner.protocol.timeouts import in_thread

    attempts = {in_thread("host", work, host): host for host in hosts}
    for attempt in as_completed(attempts):
        try:
            yield attempts[attempt], attempt.result()
        except WorkerError as error:
            say(f"Error: {attempts[attempt]}: {error}")


def _own_gpus() -> list[str]:
    from planner.program.accelerators import local_gpus

    return local_gpus()
