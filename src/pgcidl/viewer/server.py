"""`pgcidl view`."""

import os
import secrets
import signal
import socket

import uvicorn

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._options import as_path, as_paths, command
from pgcidl.compute.cache import Cache
from pgcidl.settings import ViewSettings
from pgcidl.viewer.catalogue import open_runs
from pgcidl.viewer.finding import Finder
from pgcidl.viewer.guard import guarded
from pgcidl.viewer.images import SlideImages
from pgcidl.viewer.routes import Routes
from pgcidl.viewer.what_if import WhatIf

_LOOPBACK = "127.0.0.1"


class Viewer:
    """The local server. It listens at once, so `link` works even before `serve` has started."""

    def __init__(self, settings: ViewSettings) -> None:
        folder, port = as_path(settings.folder), settings.port
        runs, finder = open_runs(folder), Finder(as_paths(settings.slides), Cache(settings.cache))
        what_if = WhatIf(finder, as_path(settings.run) if settings.run else None)
        routes = Routes(folder, runs, SlideImages(runs, finder), what_if)
        token = secrets.token_urlsafe(24)
        config = uvicorn.Config(
            guarded(routes.app(f"/{token}"), token),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # its lines would hold the token
            proxy_headers=False,
        )
        self._server = uvicorn.Server(config)
        try:
            self._socket = socket.create_server((_LOOPBACK, port))
        except OSError as error:
            raise PgcidlError(
                f"Port {port} cannot be used ({error.strerror}). Choose another --port."
            ) from error
        self.port = self._socket.getsockname()[1]
        self.link = f"http://{_LOOPBACK}:{self.port}/{token}/"

    def serve(self) -> None:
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
