"""The way to a peer that neither end can call: through the driver."""

from __future__ import annotations

from planner.protocol.link import Link
from planner.protocol.link_messages import Mail, Relayed
from planner.protocol.wire import Encoded


class Relay:
    """Sends mail over the driver's link, whose faults are therefore its only ones."""

    def __init__(self, peer: str, to_driver: Link) -> None:
        self._peer, self._to_driver = peer, to_driver
        self.bytes_sent = 0

    def send(self, mail: Mail) -> None:
        """Queue mail for the peer."""
        message = Encoded(Relayed(self._peer, mail))
        self.bytes_sent += message.nbytes
        self._to_driver.send(message)
