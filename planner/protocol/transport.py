"""gRPC with mutual TLS: one streaming method, whose messages are plain bytes. The only user of `grpc`."""

from __future__ import annotations

import os
import socket
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, Callable, Iterator

from planner.errors import ConfigError
from planner.protocol.credentials import SERVER_NAME, Credentials
from planner.protocol.errors import LinkDown
from planner.protocol.timeouts import in_thread, start_thread

# gRPC reads these once, when it is imported.
# A DataLoader forks the driver. Its children never use gRPC, whose fork handlers would disturb the parent's streams.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Resolve names as `ssh` and `ping` do, mDNS (`orin.local`) included.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
# Failures are reported as errors of this package, and not again on stderr.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc

SERVICE, METHOD = "planner.Worker", "Link"
MAX_FRAME_BYTES = 2**20 + 2**12
MAX_STREAMS = 512

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    # Links notice faults themselves. These only clear away sockets that were left with unsent data, and are long
    # because a ping waits behind everything that is queued on a slow link.
    ("grpc.keepalive_time_ms", 300_000),
    ("grpc.keepalive_timeout_ms", 600_000),
    ("grpc.http2.ping_timeout_ms", 600_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
)
_SERVER_OPTIONS = (*_OPTIONS, ("grpc.so_reuseport", 0))
_CLIENT_OPTIONS = (
    *_OPTIONS,
    ("grpc.ssl_target_name_override", SERVER_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # Otherwise a new channel would inherit an old one's dead connection, or its wait before the next attempt.
    ("grpc.use_local_subchannel_pool", 1),
)

Frames = Iterator[bytes]
HangUp = Callable[[], object]


def join_address(host: str, port: int) -> str:
    """Write `HOST:PORT`, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def connect(host: str, port: int, credentials: Credentials, outgoing: Frames) -> tuple[Frames, HangUp]:
    """Open a stream without waiting. A failure to connect shows when the stream is read."""
    tls = grpc.ssl_channel_credentials(
        credentials.authority.encode(), credentials.private_key.encode(), credentials.certificate.encode()
    )
    channel = grpc.secure_channel(f"dns:///{join_address(host, port)}", tls, _CLIENT_OPTIONS)
    call = channel.stream_stream(f"/{SERVICE}/{METHOD}")(outgoing)

    def hang_up() -> None:
        call.cancel()
        # Closing waits for a write in progress, which on a cut link takes minutes.
        start_thread("hang-up", channel.close)

    return _translated(call), hang_up


class Listener:
    """A gRPC server. It holds the port from the start: callers wait, and are not refused, until `start`."""

    def __init__(self, host: str, port: int, credentials: Credentials) -> None:
        self._server = grpc.server(
            _Daemons(),
            options=_SERVER_OPTIONS,
            maximum_concurrent_rpcs=MAX_STREAMS,
        )
        tls = grpc.ssl_server_credentials(
            [(credentials.private_key.encode(), credentials.certificate.encode())],
            root_certificates=credentials.authority.encode(),
            require_client_auth=True,
        )
        try:
            self.port: int = self._server.add_secure_port(join_address(host, port), tls)
        except RuntimeError:
            raise ConfigError(
                f"Cannot listen on {join_address(host, port)}: {_why_not_listening(host, port)}"
            ) from None

    def start(self, accept: Callable[[Frames, HangUp], Frames]) -> None:
        """Serve. `accept` takes each caller's frames, and returns those to send back."""

        def handle(incoming: Frames, context: Any) -> Frames:
            return accept(_translated(incoming), context.cancel)

        methods = {METHOD: grpc.stream_stream_rpc_method_handler(handle)}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
        self._server.start()

    def stop(self) -> None:
        """End all streams, and free the port."""
        self._server.stop(0).wait(1)


class _Daemons(Executor):
    """The threads of a pool would keep the process from exiting while a stream is open."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return in_thread("stream", partial(function, *arguments, **keywords))


def _why_not_listening(host: str, port: int) -> str:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (socket.gaierror, UnicodeError):
        return f"the name does not resolve. Use an address of this machine, or 0.0.0.0:{port} for all of them."
    except OSError as error:
        return f"{os.strerror(error.errno or 0).lower()}. Choose a free port above 1023 and an address of this machine."
    return "the port was in use a moment ago. Try again."


def _translated(frames: Frames) -> Frames:
    try:
        yield from frames
    except grpc.RpcError:
        raise LinkDown("the connection was closed") from None
