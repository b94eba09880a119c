"""A running viewer, and headless Chromium."""

import io
import json
import os
import shutil
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
from axe_playwright_python.sync_playwright import Axe
from PIL import Image
from playwright.sync_api import sync_playwright

from pgcidl.settings import ViewSettings
from pgcidl.viewer.server import Viewer

LAPTOP = {"width": 1366, "height": 768}
_QUIET = ("--disable-gpu", "--disable-quic", "--disable-component-update", "--disable-sync")
TABLET = {"width": 768, "height": 1024}
SEEN = """() => [...document.querySelectorAll(".tissue")].map((element) => {
    const { viewport } = OpenSeadragon.getViewer(element);
    const { x, y, width } = viewport.viewportToImageRectangle(viewport.getBounds(true));
    return [x, y, width];
})"""
AT_REST = """() => location.hash && [...document.querySelectorAll(".tissue")].every((element) => {
    const { world, viewport } = OpenSeadragon.getViewer(element);
    return world.getItemAt(0)?.getFullyLoaded() && !world.needsDraw()
        && viewport.getBounds().equals(viewport.getBounds(true));
})"""


@contextmanager
def viewing(folder, model=None, **options):
    viewer = Viewer(ViewSettings(folder=folder, run=model, **options))
    (thread := threading.Thread(target=viewer.serve)).start()
    try:
        yield viewer.link
    finally:
        viewer.stop()
        thread.join()


def request(link, path="", body=None, **headers):
    """With the path as it is given: other clients would resolve its dots."""
    parts = urlsplit(link)
    connection = HTTPConnection(parts.hostname, parts.port)
    method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
    connection.request(method, parts.path + path, content, headers)
    with connection.getresponse() as response:
        answer = SimpleNamespace(status=response.status, content=response.read())
    connection.close()
    return answer


def ask(link, path, body=None):
    return json.loads(request(link, f"api/{path}", body).content)


def slide_path(link, slide_id):
    return f"slides/{[slide['id'] for slide in ask(link, 'overview')['slides']].index(slide_id)}"


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program and not os.environ.get("CI"):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@contextmanager
def opened(browser, link, **options):
    """The page must log no error, and ask for nothing beyond its own link."""
    page = browser.new_page(**{"viewport": LAPTOP} | options)
    faults = []
    allowed = link.partition("#")[0], "data:"
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(allowed) or faults.append(r.url))
    page.goto(link)
    try:
        yield page
    finally:
        page.context.close()
    assert not faults


def settle(page, pause_ms=250):
    """Until the slide has stopped moving and is whole, and the link has caught up."""
    page.wait_for_timeout(pause_ms)
    for _ in range(1500):
        if page.evaluate(AT_REST):
            return page.wait_for_timeout(pause_ms)
        page.wait_for_timeout(20)
    raise TimeoutError("the viewer never came to rest")


def on_screen(page, x, y, pane=0):
    left, top, width = page.evaluate(SEEN)[pane]
    box = page.locator(".pane").nth(pane).bounding_box()
    return box["x"] + (x - left) * box["width"] / width, box["y"] + (y - top) * box["width"] / width


def screenshot(page, style=None, **options):
    return np.asarray(Image.open(io.BytesIO(page.screenshot(style=style, **options))), int)[..., :3]


def colour_at(page, x, y):
    left, top = on_screen(page, x, y)
    return screenshot(page, clip={"x": left, "y": top, "width": 2, "height": 2})[0, 0]


def sign_in(page, reader):
    page.locator("#reader").fill(reader)
    page.locator("#reader").blur()


def inaccessible(page):
    """What axe finds against WCAG 2 at level AA."""
    found = Axe().run(page, options={"runOnly": ["wcag2a", "wcag2aa"]}).response["violations"]
    return [(fault["id"], fault["nodes"][0]["html"][:120]) for fault in found]
