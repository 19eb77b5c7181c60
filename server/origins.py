"""Keep other web sites out of a local server, whose API can run any command on the host.

CORS alone would not. It hides the answer to a form's POST but lets the POST happen, it does not
cover websockets, and a site whose name is made to resolve to 127.0.0.1 is not foreign to it.
"""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose


class OwnOriginOnly:
    def __init__(self, app: ASGIApp, any_host: bool) -> None:
        """`any_host` suits a server with a password, which a borrowed name does not bring."""
        self._app = app
        self._any_host = any_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unframed(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["X-Frame-Options"] = "SAMEORIGIN"
            await send(message)

        if scope["type"] == "lifespan" or not (refusal := self._refusal(Headers(scope=scope))):
            await self._app(scope, receive, send_unframed)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await PlainTextResponse(refusal, 403)(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._any_host and not _is_loopback(host):
            return "With no password, this server answers to localhost and 127.0.0.1 only."
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return "This server answers no other web origin."
        return None


def _is_loopback(host_and_port: str) -> bool:
    try:
        name = urlsplit(f"//{host_and_port}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
