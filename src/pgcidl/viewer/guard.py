"""Who may ask the server: only a page on this computer that knows the link's token."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HOSTS = ("127.0.0.1", "localhost")  # on any port, because an SSH tunnel may change it
_MAX_BODY_BYTES = 40_000_000  # the row numbers of the largest slide
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "style-src 'self' 'unsafe-inline'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def guarded(app: ASGIApp, token: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (_refusal(scope, token) or app)(scope, receive, send_with_headers)

    return guard


def _refusal(scope: Scope, token: str) -> PlainTextResponse | None:
    headers, first_part = Headers(scope=scope), scope["path"][1:].partition("/")[0]
    name, colon, port = headers.get("host", "").partition(":")
    if name not in _HOSTS or (colon and not port.isdecimal()):
        return PlainTextResponse("Use 127.0.0.1 or localhost, through SSH if need be.", 403)
    if not secrets.compare_digest(ascii(first_part), ascii(token)):
        return PlainTextResponse("Open the whole link that `pgcidl view` printed last.", 403)
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        return PlainTextResponse("The request is too large, or does not state its size.", 413)
    return None
