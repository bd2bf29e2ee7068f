"""The worker answers onav's requests on the socket whose descriptor is its one argument."""

from __future__ import annotations

import socket
import sys
from contextlib import suppress

import wire


def serve(descriptor: int) -> None:
    stream = socket.socket(fileno=descriptor).makefile("rwb")
    settings = wire.receive(stream)
    try:
        from world import Refusal, World
    except ImportError as error:
        wire.send(stream, {"cannot_import": str(error)})
        return
    world = World(**settings)
    wire.send(stream, world.examine())
    while True:
        request = wire.receive(stream)
        try:
            reply = getattr(world, request.pop("call"))(**request)
        except Refusal as refusal:
            reply = {"refusal": refusal.reason, "file": refusal.file}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        wire.send(stream, reply)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(int(sys.argv[1]))
