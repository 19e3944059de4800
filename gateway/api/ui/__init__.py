"""The console: static files that need no key, since all that they show comes from the API."""

from functools import partial
from pathlib import Path

from aiohttp import web

from gateway.accounts.access import Access
from gateway.api.door.call import Call, Gate, Route
from gateway.core.errors import Code, GatewayError

_FOLDER = Path(__file__).with_name("static")
# Not `mimetypes`: it reads the machine's tables, and a browser runs no module of the wrong type.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # With no policy allowed, the browser itself refuses to turn a string into markup.
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def routes(access: Access) -> list[Route]:
    files = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    assets = {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in files}
    page = assets.pop("index.html")
    return [
        Route("GET", "/ui", partial(_respond, page, ".html"), "The console", gate=Gate.OPEN),
        Route("GET", "/ui/", _to_page, "Redirects to the console", gate=Gate.OPEN),
        Route("GET", "/ui/access", partial(_access, access), "Whether a key is needed", gate=Gate.OPEN),
        Route("GET", "/ui/{name:.+}", partial(_asset, assets), "A file of the console", gate=Gate.OPEN),
    ]


async def _to_page(call: Call) -> web.Response:
    """Relative, like every URL of the page, so that a proxy's path prefix is kept."""
    return web.Response(status=308, headers=call.headers | {"Location": "../ui"})


async def _access(access: Access, call: Call) -> web.Response:
    return call.json({"needs_key": access.needs_key})


async def _asset(assets: dict[str, bytes], call: Call) -> web.Response:
    name = call.request.match_info["name"]
    if name not in assets:
        raise GatewayError(Code.ROUTE_NOT_FOUND, "no such file; the console is at /ui")
    return await _respond(assets[name], Path(name).suffix, call)


async def _respond(body: bytes, suffix: str, call: Call) -> web.Response:
    headers = call.headers | _HEADERS
    return web.Response(body=body, headers=headers, content_type=_TYPES[suffix], charset="utf-8")
