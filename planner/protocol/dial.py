"""Calling a worker, and saying why it did not answer."""

from __future__ import annotations

import errno
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any

from planner.errors import WorkerError
from planner.protocol import transport
from planner.protocol.credentials import SERVER_NAME, Credentials
from planner.protocol.errors import LinkDown, LostError, WireError
from planner.protocol.link import Link
from planner.protocol.link_messages import Busy, Hello, Refused, Welcome
from planner.protocol.timeouts import Timeouts

WELCOME_S = 120.0
"""A worker that is alive may take this long to accept a job: the first use of a GPU is slow."""
_RESTART_S = 4.0
"""A worker that restarts leaves its port closed for less than this."""
_BUSY_S = 1.0
"""A worker may take this long to notice that its last driver has exited."""
_RETRY_S = 0.1
_DIAGNOSIS_S = 1.5


class BusyError(WorkerError):
    """The worker serves another driver."""


def dial(endpoint: tuple[str, int], credentials: Credentials, hello: Hello, wait_s: float) -> tuple[Link, Welcome]:
    """Call a worker once. The caller must start to read the link."""
    link = Link(Timeouts(hello.timeout_s))
    link.attach(*transport.connect(*endpoint, credentials, link.frames()))
    where = f"The worker {hello.name} at {transport.join_address(*endpoint)}"
    return link, greet(link, hello, where, wait_s, link.receive)


def greet(link: Link, hello: Hello, where: str, wait_s: float, answer: Callable[[], Any]) -> Welcome:
    """Say `hello`, and close the link unless the `answer` is a welcome. `where` names the worker in errors."""
    link.patience_s, link.deadline = wait_s, time.monotonic() + wait_s + WELCOME_S
    link.set_timeouts(Timeouts(hello.timeout_s))
    link.send(hello)
    try:
        said = answer()
        if isinstance(said, Welcome):
            link.patience_s, link.deadline = link.timeouts.silence_s, float("inf")
            return said
        if isinstance(said, Busy):
            raise BusyError(f"{where} is busy: {said.reason}", device=hello.name)
        if isinstance(said, Refused):
            raise WorkerError(f"{where} refused the job: {said.reason}", device=hello.name)
        raise WireError("Its answer is not understood. Install the same version of planner on both machines.")
    except BaseException as error:
        link.close()
        if isinstance(error, WireError):
            raise WorkerError(f"{where} cannot be used. {error}", device=hello.name) from None
        raise


def dial_patiently(
    endpoint: tuple[str, int], credentials: Credentials, hello: Hello, wait_s: float, *, explain: bool = True
) -> tuple[Link, Welcome]:
    """Call a worker, and wait if it is restarting or dropping its last job. To `explain` a failure takes seconds."""
    started = time.monotonic()
    deadline, give_up_at = started + wait_s, started + _RESTART_S
    identified = False
    while True:
        attempt_at = time.monotonic()
        try:
            return dial(endpoint, credentials, hello, max(deadline - attempt_at, _RETRY_S))
        except BusyError:
            if time.monotonic() > min(started + _BUSY_S, deadline):
                raise
        except LinkDown as error:
            if time.monotonic() - attempt_at > 1.0:
                # It was there, and left: that is how a restart begins.
                give_up_at = time.monotonic() + _RESTART_S
            if time.monotonic() + _RETRY_S > min(give_up_at, deadline):
                cause = diagnose(endpoint, credentials) if explain else str(error)
                raise _unreachable(hello.name, endpoint, cause) from None
            if not identified and (problem := wrong_party(endpoint, credentials)):
                raise WorkerError(str(_unreachable(hello.name, endpoint, problem)), device=hello.name) from None
            identified = True
        time.sleep(_RETRY_S)


def _unreachable(name: str, endpoint: tuple[str, int], problem: str) -> LostError:
    return LostError(f"Cannot reach the worker {name} at {transport.join_address(*endpoint)}: {problem}", device=name)


def diagnose(endpoint: tuple[str, int], credentials: Credentials) -> str:
    """Find the step at which a connection fails, which gRPC does not tell in any stable form."""
    host, port = endpoint
    try:
        socket.create_connection(endpoint, _DIAGNOSIS_S).close()
    except (socket.gaierror, UnicodeError):
        return f"the name {host} does not resolve. Check its spelling, or use the machine's IP address."
    except ConnectionRefusedError:
        return (
            f"nothing listens on that port. Start `planner worker --listen 0.0.0.0:{port} --key cluster.key` there; "
            "if it runs, check that it does not listen on a loopback address alone."
        )
    except OSError as error:
        if error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH):
            return "there is no route to it. Check that the machine is on, and that the address is right."
        return f"it does not answer. Check that the machine is on, and that no firewall blocks TCP port {port}."
    return wrong_party(endpoint, credentials) or (
        "it accepts connections but does not answer, so it is frozen, overloaded or still starting. "
        "Try again, or restart `planner worker` there."
    )


def wrong_party(endpoint: tuple[str, int], credentials: Credentials) -> str | None:
    """What is wrong, if whoever listens there is certainly no member of this cluster."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=credentials.authority)
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection(endpoint, _DIAGNOSIS_S) as connection:
            context.wrap_socket(connection, server_hostname=SERVER_NAME).close()
    except ssl.SSLCertVerificationError:
        return (
            f"it holds another key than this one ({credentials.fingerprint}). "
            "Copy the same key file to every machine, and restart the worker."
        )
    except ssl.SSLError as error:
        if error.reason in ("WRONG_VERSION_NUMBER", "UNKNOWN_PROTOCOL", "RECORD_LAYER_FAILURE"):
            return "what listens on that port is not a planner worker. Check the port."
    except (OSError, UnicodeError):
        pass
    return None
