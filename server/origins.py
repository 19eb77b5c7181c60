"""Keep other web sites out of a local server, whose API can run any command on the host.

CORS alone would not. It hides the answer to a form's POST but lets the POST happen, and it does not
cover websockets. This is a second guard, beside the password.
"""

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_REFUSAL = "This server answers no other web origin."


class OwnOriginOnly:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unframed(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["X-Frame-Options"] = "SAMEORIGIN"
            await send(message)

        if scope["type"] == "lifespan" or _is_own(Headers(scope=scope)):
            await self._app(scope, receive, send_unframed)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await PlainTextResponse(_REFUSAL, 403)(scope, receive, send)


def _is_own(headers: Headers) -> bool:
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    return origin is None or origin.lower() in (f"http://{host}", f"https://{host}")
