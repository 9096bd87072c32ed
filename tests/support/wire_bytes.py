"""One message of the wire format as a byte string."""

import io

from planner.protocol import wire


def dumps(value):
    file = io.BytesIO()
    wire.dump(value, file)
    return file.getvalue()


def loads(data):
    return wire.load(io.BytesIO(data))
