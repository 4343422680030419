"""The HTTP endpoint of `queuety work --health-port`.

The supervisor serves it from the workers' latest reports, so it answers at once, even for a blocked worker.
"""

from __future__ import annotations

import contextlib
import json
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeAlias

from queuety_async.cli.commands import Problem

Report: TypeAlias = dict[str, Any]
"""The fields of a `Health`."""

_VERDICTS = {"/live": "loop", "/ready": "ok", "/health": "ok", "/healthz": "ok", "/": "ok"}


def unwell(problem: str, *, loop: bool = True) -> Report:
    """For a worker that cannot speak for itself. Its database is unknown."""
    return {"database": None, "loop": loop, "claiming": False, "problems": [problem], "ok": False}


@contextlib.contextmanager
def serving(host: str, port: int, reports: Callable[[], list[Report]]) -> Iterator[str]:
    """Yields its address."""

    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if not (verdict := _VERDICTS.get(self.path.partition("?")[0])):
                self.send_error(HTTPStatus.NOT_FOUND, "Ask for /live or /ready")
                return
            workers = reports()
            ok = all(worker[verdict] for worker in workers)
            body = json.dumps({"ok": ok, "workers": workers}).encode()
            self.send_response(HTTPStatus.OK if ok else HTTPStatus.SERVICE_UNAVAILABLE)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_HEAD = do_GET

        def log_message(self, format: str, *args: Any) -> None:
            """A line for each probe would drown the workers' log."""

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server((host, port), Probe)
    except OSError as error:
        raise Problem(f"Cannot serve health: {error.strerror}. Try another --health-host or --health-port.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="queuety-health", daemon=True).start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}"
        finally:
            server.shutdown()
