"""`pgcidl view`: a server that answers only a page on this computer with the link's token."""

import os
import secrets
import signal
import socket
import threading
import zlib
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._options import as_path, as_paths, command
from pgcidl.compute.cache import Cache
from pgcidl.settings import ViewSettings
from pgcidl.viewer.catalogue import Finder, open_runs
from pgcidl.viewer.routes import Routes
from pgcidl.viewer.what_if import WhatIf

_LOOPBACK = "127.0.0.1"
_HOSTS = (_LOOPBACK, "localhost")  # on any port, because an SSH tunnel may change it
_USUAL_PORTS = range(20_000, 30_000)  # below those that systems hand out
_MAX_BODY_BYTES = 40_000_000  # the row numbers of the largest slide
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "style-src 'self' 'unsafe-inline'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Viewer:
    """The local server. It listens at once, so `link` works even before `serve` has started."""

    def __init__(self, settings: ViewSettings) -> None:
        folder = as_path(settings.folder)
        runs = open_runs(folder)
        finder = Finder(as_paths(settings.slides), Cache(settings.cache))
        what_if = WhatIf(finder, as_path(settings.run) if settings.run else None)
        self._routes = Routes(folder, runs, finder, what_if)
        token = secrets.token_urlsafe(24)
        config = uvicorn.Config(
            _guarded(self._routes.app(f"/{token}"), token),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # its lines would hold the token
            proxy_headers=False,
        )
        self._server = uvicorn.Server(config)
        self._socket = _listening(settings.port, folder)
        self.port = self._socket.getsockname()[1]
        self.link = f"http://{_LOOPBACK}:{self.port}/{token}/"

    def serve(self) -> None:
        threading.Thread(target=self._routes.load_ahead, daemon=True).start()
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True


@command(ViewSettings)
def view(settings: ViewSettings) -> None:
    """Print a link, and serve it until Ctrl-C."""
    viewer = Viewer(settings)
    for number in (signal.SIGINT, signal.SIGTERM):  # the usual way to end, and no interruption
        signal.signal(number, lambda *_: viewer.stop())
    log.info("Open this link in a browser. Ctrl-C stops the viewer.")
    if "SSH_CONNECTION" in os.environ:
        tunnel = f"{viewer.port}:{_LOOPBACK}:{viewer.port} {socket.gethostname()}"
        log.info(f"On your own computer, first run: ssh -N -L {tunnel}")
    print(viewer.link, flush=True)
    viewer.serve()


def _listening(port: int, folder: Path) -> socket.socket:
    """A socket on this port, or else on the folder's usual one, or else on any.

    A browser keeps unsaved work by port, so it finds that again when the viewer is started anew.
    """
    if not port:
        usual = _USUAL_PORTS[zlib.crc32(os.fsencode(folder.resolve())) % len(_USUAL_PORTS)]
        with suppress(OSError):
            return socket.create_server((_LOOPBACK, usual))
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise PgcidlError(
            f"Port {port} cannot be used ({error.strerror}). Choose another --port."
        ) from error


def _guarded(app: ASGIApp, token: str) -> ASGIApp:
    """The app, behind a check of each request and with the security headers on each answer."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        responder = _refusal(scope, token) or app
        await responder(scope, receive, send_with_headers)

    return guard


def _refusal(scope: Scope, token: str) -> PlainTextResponse | None:
    headers = Headers(scope=scope)
    name, colon, port = headers.get("host", "").partition(":")
    if name not in _HOSTS or (colon and not port.isdecimal()):
        return PlainTextResponse("Use 127.0.0.1 or localhost, through SSH if need be.", 403)
    given_token = scope["path"][1:].partition("/")[0]
    if not secrets.compare_digest(ascii(given_token), ascii(token)):
        return PlainTextResponse("Open the whole link that `pgcidl view` printed last.", 403)
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        return PlainTextResponse("The request is too large, or does not state its size.", 413)
    return None
