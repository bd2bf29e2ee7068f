"""An S3 server on loopback, behind a relay that can cut its answers short."""

import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

from onav.training.launch.launcher import reserved_port
from tests.helpers import wait_until


def _answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def s3_server():
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p"]
    with (
        reserved_port() as port,
        subprocess.Popen([*command, str(port)], stderr=subprocess.DEVNULL) as process,
    ):
        try:
            wait_until(lambda: _answers(port), process)
            yield port
        finally:
            process.kill()


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream_port, self.url = upstream_port, f"http://127.0.0.1:{self.server_address[1]}"
        self.ranges_asked = self.drops_left = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        """One request without a body. The server closes its connection after each answer."""
        relay, request = self.server, b""
        while b"\r\n\r\n" not in request:
            if not (more := self.request.recv(1 << 16)):
                return
            request += more
        with socket.create_connection(("127.0.0.1", relay.upstream_port)) as upstream:
            upstream.sendall(request)
            answer = upstream.makefile("rb").read()
        with relay.lock:
            is_range = b"\r\nrange:" in request.lower()
            drops = is_range and relay.drops_left > 0
            relay.ranges_asked += is_range
            relay.drops_left -= drops
        with suppress(ConnectionError):
            self.request.sendall(answer[:-200] if drops else answer)
