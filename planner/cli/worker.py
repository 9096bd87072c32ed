"""`planner worker`. typer evaluates the annotations, so they are written as for Python 3.8."""

import contextlib
import json
import logging
import re
import signal
import socket
from pathlib import Path
from typing import List, Optional, Tuple

import typer
from typing_extensions import Annotated

from planner.errors import ConfigError
from planner.spec.folders import cache_folder

_LISTEN = "0.0.0.0:7070"
_EVERYWHERE = ("0.0.0.0", "::")


def worker(
    listen: Annotated[
        Optional[str],
        typer.Option(metavar="HOST:PORT", help=f"Where to listen. Default: {_LISTEN}, on every interface."),
    ] = None,
    key: Annotated[Path, typer.Option(help="The cluster's key, from `planner keygen`.")] = Path("cluster.key"),
    device: Annotated[
        Optional[str],
        typer.Option(help="cpu, cuda:N, xpu:N or mps, unless the cluster says. Default: the first GPU, else cpu."),
    ] = None,
    threads: Annotated[
        Optional[int], typer.Option(min=1, help="CPU threads, unless the cluster says. Default: one for each core.")
    ] = None,
    allow_import: Annotated[
        Optional[List[str]],
        typer.Option(metavar="PKG", help="Let jobs import this package, for the operators it adds. Repeatable."),
    ] = None,
    cache_dir: Annotated[
        Optional[Path], typer.Option(help="Where to keep weights between jobs. Default: the user's cache folder.")
    ] = None,
    cache_limit: Annotated[
        str, typer.Option(metavar="SIZE", help="The most that cached weights may take. 0 keeps none.")
    ] = "10GiB",
    connect: Annotated[
        Optional[str], typer.Option(metavar="HOST:PORT", help="Call the driver there, and open no port.")
    ] = None,
    name: Annotated[Optional[str], typer.Option(help="With --connect, this device's name in the cluster.")] = None,
) -> None:
    """Serve jobs on this machine, one after another."""
    from planner.protocol.credentials import Credentials
    from planner.protocol.process import WorkerSettings
    from planner.worker.supervisor import host_to_bind, supervise

    if connect is not None and listen is not None:
        raise ConfigError("A worker either listens or calls out. Leave --listen or --connect out.")
    if (connect is None) != (name is None):
        raise ConfigError("--connect and --name go together: the driver knows a worker that calls by its name.")
    if connect is None:
        host, port = _parse_listen(listen or _LISTEN)
    else:
        host, port, name = _parse_connect(connect, name)
    check_packages(allow_import or [])
    cache_bytes = _parse_cache_limit(cache_limit)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("planner").setLevel(logging.INFO)
    credentials = Credentials.load(key)
    settings = WorkerSettings(
        host=host if name else host_to_bind(host),
        calls_as=name,
        port=port,
        credentials=credentials,
        device=device,
        threads=threads,
        allowed_imports=tuple(allow_import or ()),
        cache_dir=str(_make_cache_dir(cache_dir)) if cache_bytes else None,
        cache_bytes=cache_bytes,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        supervise(settings, lambda port, device: _announce(host, port, device, credentials.fingerprint, name))


def check_packages(packages: List[str]) -> None:
    """Raise unless these can be the values of --allow-import."""
    for package in packages:
        if not all(part.isidentifier() for part in package.split(".")):
            raise ConfigError(f"--allow-import {package} names no package. Write one name as `import` takes it.")


def _parse_listen(text: str) -> Tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9A-Za-z:.%]+)\]|([\w.-]+)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise ConfigError(f"--listen {text} is not HOST:PORT. Write, for example, 0.0.0.0:7070 or [::1]:7070.")
    return match[1] or match[2], int(match[3])


def _parse_connect(address: str, name: Optional[str]) -> Tuple[str, int, str]:
    from planner.spec.cluster import Cluster

    try:
        [device] = Cluster.load({"devices": [{"name": name, "address": address}]}).devices
    except ConfigError as error:
        raise ConfigError(f"--connect {address} --name {name} cannot be used. {error}") from None
    assert device.endpoint is not None
    return (*device.endpoint, device.name)


def _parse_cache_limit(text: str) -> int:
    from planner.spec.units import parse_bytes

    try:
        return parse_bytes(text)
    except ValueError:
        raise ConfigError(f"--cache-limit {text} is not a size. Write, for example, 10GiB, or 0 for none.") from None


def _make_cache_dir(folder: Optional[Path]) -> Path:

    folder = folder or cache_folder("weights")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot make {folder}: {error.strerror}. Choose another with --cache-dir, or pass --cache-limit 0."
        ) from None
    return folder.resolve()


def _announce(host: str, port: int, device: str, fingerprint: str, calls_as: Optional[str]) -> None:
    if calls_as:
        entries = f'"listen": "0.0.0.0:{port}" at its top, and this in "devices"'
        typer.echo(f"Calling {host} with key {fingerprint}. The driver's cluster.json needs {entries}:", err=True)
        typer.echo(json.dumps({"name": calls_as, "inbound": True, "device": device}))
        return
    hostname = socket.gethostname()
    public = hostname if host in _EVERYWHERE else f"[{host}]" if ":" in host else host
    name = hostname.split(".")[0] + ("" if port == 7070 else f"-{port}")
    typer.echo(f'Listening with key {fingerprint}. Add this to "devices" in cluster.json:', err=True)
    typer.echo(json.dumps({"name": name, "address": f"{public}:{port}", "device": device}))
    if host in _EVERYWHERE:
        typer.echo(f"If the other machines do not know this one as {hostname}, write its IP address there.", err=True)
