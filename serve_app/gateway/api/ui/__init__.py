"""`/ui`: the status page, with usage, keys and a playground.

The page holds no data, so it is public. It sends the visitor's key with each call that it makes.

Runs in the gateway. May import `api.http`, but no API format.
"""

import base64
import hashlib
from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

_SCRIPTS = (
    *("dom.js", "server.js", "chart.js"),
    *("overview.js", "gpus.js", "usage.js", "keys.js"),
    *("pictures.js", "reply.js", "chat.js", "speech.js"),
    "main.js",
)


def router() -> APIRouter:
    page, policy = _assemble()
    routes = APIRouter()

    @routes.get("/ui", include_in_schema=False)
    async def ui() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy, "Cache-Control": "no-cache"})

    return routes


def _assemble() -> tuple[str, str]:
    """One document, so that one public route is enough, and a policy that admits only its own code."""
    style = _read("style.css")
    script = "\n".join(map(_read, _SCRIPTS))
    page = (
        _read("index.html")
        .replace("<style></style>", f"<style>{style}</style>")
        .replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    )
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return page, policy


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
