"""An ordered stream of values in both directions, that notices when the other end falls silent.

Each frame is either a chunk of a message or a beat, and any frame is a sign of life. Pings would wait behind all the
data that is queued, and so make a slow link look dead; chunks keep arriving. The receiver asks for chunks that are
small enough to arrive often, and large enough to be cheap.
"""

from __future__ import annotations

import json
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from planner.protocol import wire
from planner.protocol.errors import LinkDown, WireError
from planner.protocol.link_messages import Fatal
from planner.protocol.timeouts import Stall, Timeouts, start_thread

logger = logging.getLogger(__name__)

MIN_CHUNK_BYTES = 2**15
MAX_CHUNK_BYTES = 2**20
DATA, BEAT = b"D", b"B"
_HAND_OVER_S = 0.002
_QUICK_BEATS = 8
"""The number of heartbeats that are answered at once, to compare the clocks of a new link."""


class Link:
    """One end of a stream of values, with its heartbeat."""

    def __init__(self, timeouts: Timeouts) -> None:
        self.timeouts = timeouts
        self.patience_s = timeouts.silence_s
        """The link closes after so much silence."""
        self.deadline = math.inf
        """The value of `time.monotonic()` at which the link closes."""
        self.status: Callable[[], Any] = lambda: None
        """What each beat tells the other end, where it appears as `remote_status`."""
        self.remote_status: Any = None
        self.heard_at: float | None = None
        self.bytes_sent = self.bytes_received = 0
        self.closed = threading.Event()
        self.reason = ""
        self.silence = Stall()

        lock = threading.RLock()
        self._changed, self._taken = threading.Condition(lock), threading.Condition(lock)
        self._queue: deque[wire.Encoded] = deque()
        self._sending: _Cutter | None = None
        self._finishing = False
        self._beat_due = 0.0
        self._quick_beats = _QUICK_BEATS
        self._chunk_bytes = self._wanted_bytes = MIN_CHUNK_BYTES
        self._window = (0.0, 0)
        self._unread = memoryview(b"")
        self._last_beat: tuple[float, float] | None = None
        self._clock_samples: deque[tuple[float, float]] = deque(maxlen=60)
        self._incoming: Iterator[bytes] = iter(())
        self._hang_up: Callable[[], object] = lambda: None

    def attach(self, incoming: Iterator[bytes], hang_up: Callable[[], object]) -> None:
        """Join a transport. `incoming` raises LinkDown when it breaks; `hang_up` must interrupt it, and not block."""
        self._incoming, self._hang_up = incoming, hang_up
        start_thread("link-watch", self._watch)

    def set_timeouts(self, timeouts: Timeouts) -> None:
        """Beat at the rate of these timeouts from now on."""
        self.timeouts = timeouts
        self._beat_now()

    def send(self, value: Any) -> None:
        """Queue a value. On a closed link it is dropped: the loss is reported where the link is read."""
        encoded = value if isinstance(value, wire.Encoded) else wire.Encoded(value)
        with self._changed:
            if not self.closed.is_set() and not self._finishing:
                self._queue.append(encoded)
                self._changed.notify()

    def let_send(self) -> None:
        """Wait a moment for the transport to take what is queued. Its thread could not, while this one runs Python."""
        with self._changed:
            self._taken.wait_for(lambda: not self._queue, _HAND_OVER_S)

    def discard_queued(self) -> None:
        """Drop the messages of which nothing was sent yet."""
        with self._changed:
            self._queue.clear()

    def receive(self) -> Any:
        """Wait for the next value. Raises LinkDown if the link ends first."""
        return wire.decode(self._fill)

    def listen(self, on_message: Callable[[Any], None], on_down: Callable[[str], None]) -> None:
        """Read in a thread until the link ends. `on_message` must not block."""
        start_thread("link-read", self._read, on_message, on_down)

    def finish(self, last: Any = None) -> None:
        """Send what is queued, then end the stream."""
        if last is not None:
            self.send(last)
        with self._changed:
            self._finishing = True
            self.deadline = min(self.deadline, time.monotonic() + self.timeouts.dial_s)
            self._changed.notify()

    def close(self, reason: str = "the connection was closed") -> None:
        """End the link at once, and drop what is queued."""
        with self._changed:
            if self.closed.is_set():
                return
            self.reason = reason
            self.closed.set()
            self._sending = None
            self._queue.clear()
            self._changed.notify()
        self._hang_up()

    @property
    def clock_offset_s(self) -> float:
        """The other end's `perf_counter` minus this one's, from the quickest recent round trip."""
        return min(self._clock_samples.copy(), default=(0.0, 0.0))[1]

    def frames(self) -> Iterator[bytes]:
        """Yield the frames for the transport to write, until the link ends."""
        while (frame := self._next_frame()) is not None:
            yield frame

    def _next_frame(self) -> bytes | None:
        with self._changed:
            while True:
                if self._sending is None and self._queue:
                    self._sending = _Cutter(self._queue.popleft())
                    self._taken.notify_all()
                message, now = self._sending, time.monotonic()
                if self.closed.is_set() or (self._finishing and message is None):
                    return None
                if now >= self._beat_due:
                    self._beat_due, message = now + self.timeouts.beat_s, None
                    break
                if message is not None:
                    break
                self._changed.wait(self._beat_due - now)
        if message is None:
            return self._beat()
        frame = message.cut(self._chunk_bytes)
        if message.done:
            self._sending = None
        self.bytes_sent += len(frame)
        return frame

    def _beat(self) -> bytes:
        beat = [self._wanted_bytes, time.perf_counter(), self._last_beat, self.status()]
        return BEAT + json.dumps(beat).encode()

    def _beat_now(self) -> None:
        with self._changed:
            self._beat_due = 0.0
            self._changed.notify()

    def _hear_beat(self, frame: bytes) -> None:
        now = time.perf_counter()
        try:
            wanted_bytes, sent_at, echo, self.remote_status = json.loads(frame[1:])
            self._chunk_bytes = min(max(int(wanted_bytes), MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)
            self._last_beat = (float(sent_at), now)
            if echo is not None:
                out, back = echo[1] - echo[0], now - sent_at
                self._clock_samples.append((out + back, (out - back) / 2))
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            raise WireError("A beat is malformed. Check that both ends run the same version of planner.") from None
        if self._quick_beats:
            self._quick_beats -= 1
            self._beat_now()

    def _size_chunks(self, size: int, now: float) -> None:
        """Ask for larger chunks once two fit in a beat, and for smaller ones when one took several."""
        started_at, count = self._window
        if now - started_at > self.timeouts.beat_s:
            started_at, count = now, 0
        self._window = (started_at, count + size)
        wanted = self._wanted_bytes
        if self.heard_at is not None and now - self.heard_at > 2 * self.timeouts.beat_s:
            wanted = max(wanted // 4, MIN_CHUNK_BYTES)
        elif count >= 2 * wanted:
            wanted = min(wanted * 2, MAX_CHUNK_BYTES)
        if wanted != self._wanted_bytes:
            self._wanted_bytes = wanted
            self._beat_now()

    def _next_chunk(self) -> memoryview:
        try:
            for frame in self._incoming:
                now = time.monotonic()
                if frame[:1] == DATA:
                    self._size_chunks(len(frame), now)
                    self.heard_at = now
                    self.bytes_received += len(frame)
                    return memoryview(frame)[1:]
                if frame[:1] != BEAT:
                    raise WireError("A frame is malformed. Check that both ends run the same version of planner.")
                self.heard_at = now
                self._hear_beat(frame)
            self.close()
        except LinkDown as error:
            self.close(str(error))
        raise LinkDown(self.reason)

    def _fill(self, buffer: memoryview) -> None:
        while buffer:
            if not self._unread:
                self._unread = self._next_chunk()
            count = min(len(buffer), len(self._unread))
            buffer[:count] = self._unread[:count]
            buffer, self._unread = buffer[count:], self._unread[count:]

    def _read(self, on_message: Callable[[Any], None], on_down: Callable[[str], None]) -> None:
        try:
            while True:
                on_message(self.receive())
        except LinkDown as error:
            reason = str(error)
        except Exception as error:
            logger.debug("A message could not be used.", exc_info=True)
            reason = f"a message was refused ({error})"
            self.finish(Fatal(reason))
        on_down(reason)

    def _watch(self) -> None:
        while not self.closed.wait(period_s := self.timeouts.beat_s / 2):
            if self.silence.update(self.heard_at, period_s) > self.patience_s:
                self.close(f"nothing was heard for {self.patience_s:.3g} s")
            elif time.monotonic() > self.deadline:
                self.close("no answer came in time")


class _Cutter:
    """Cuts a message into frames, with one copy. Small tensors share a frame."""

    def __init__(self, message: wire.Encoded) -> None:
        self._message = message  # Owns the memory that the pieces point to.
        self._pieces = deque(message.pieces())

    @property
    def done(self) -> bool:
        return not self._pieces

    def cut(self, size: int) -> bytes:
        # Some room for the tree, or a tensor whose size is a power of two would spill into one more frame.
        room = size + 1024
        parts: list[bytes | memoryview] = [DATA]
        while self._pieces and room:
            piece = self._pieces.popleft()
            if len(piece) > room:
                self._pieces.appendleft(piece[room:])
                piece = piece[:room]
            parts.append(piece)
            room -= len(piece)
        return b"".join(parts)
