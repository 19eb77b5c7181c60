"""Open the link to a flow run, as commands print it, in Prefect's V2 UI.

The link leads to the V1 UI. That has no way to sign in there, nor to open the links in a log.
"""

from starlette.requests import Request
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


def preferring_v2(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        is_link = scope["type"] == "http" and scope["path"].startswith("/runs/flow-run/")
        if is_link and Request(scope).cookies.get("prefect_ui_version") != "v1":
            await RedirectResponse(f"/v2{scope['path']}")(scope, receive, send)
        else:
            await app(scope, receive, send)

    return serve
