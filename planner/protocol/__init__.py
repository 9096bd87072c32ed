"""All that a driver and its workers share: messages, the wire format, TLS and links."""
