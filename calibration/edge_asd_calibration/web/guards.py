"""The checks that precede routing, so that a new route is protected by default: Host, sign-in and CSRF."""

import secrets
import socket
from urllib.parse import quote, urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edge_asd.config.schema import WebConfig
from edge_asd.errors import EdgeAsdError
from edge_asd_calibration.web.sessions import SessionStore

CSRF_HEADER = "X-CSRF-Token"
_SAFE_METHODS = ("GET", "HEAD")
_PUBLIC_ROUTES = {("GET", "/login"), ("HEAD", "/login"), ("POST", "/api/session")}
_PUBLIC_PREFIX = "/static/public/"
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; "
    "media-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; object-src 'none'; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def list_host_names(web: WebConfig) -> list[str]:
    """Return the names under which the console is served. The one from `web.url` comes first."""
    host_name = socket.gethostname()
    short_name = host_name.partition(".")[0]
    bound_name = None if web.host in ("0.0.0.0", "::") else web.host
    names = [urlsplit(web.url or "").hostname, bound_name, host_name, short_name, f"{short_name}.local"]
    return list(dict.fromkeys(name.lower() for name in (*names, "localhost", "127.0.0.1", "::1") if name))


class AccessGuard:
    """ASGI middleware that sets `request.state.session`, and the security headers of every response."""

    def __init__(self, app: ASGIApp, web: WebConfig, sessions: SessionStore) -> None:
        self._app, self._sessions = app, sessions
        self._host_names, self._public_origin = list_host_names(web), web.url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_RESPONSE_HEADERS)
                is_asset = scope["path"].startswith("/static/")
                headers.setdefault("Cache-Control", "private, no-cache" if is_asset else "no-store")
            await send(message)

        try:
            rejection = self._check_request(Request(scope))
        except EdgeAsdError:
            rejection = _build_error(503, "The list of users is unreadable. Run `edge-asd users list`.")
        return await (rejection or self._app)(scope, receive, send_with_headers)

    def _check_request(self, request: Request) -> Response | None:
        """Return the rejection, or None."""
        path, host = request.scope["path"], request.headers.get("host", "").lower()
        if not self._is_known_host(host, request.scope["server"][0]):
            return _build_error(
                400, "The Host header is not a name of this box. Set web.url to this address."
            )
        is_safe = request.method in _SAFE_METHODS
        allowed_origins = None, f"{request.scope['scheme']}://{host}", self._public_origin
        if not is_safe and request.headers.get("origin") not in allowed_origins:
            return _build_error(403, "The request's Origin is another site. Behind a proxy, set web.url.")
        session = request.state.session = self._sessions.resume_session(request.session.get("id"))
        is_public_asset = is_safe and path.startswith(_PUBLIC_PREFIX) and ".." not in path
        if is_public_asset or (request.method, path) in _PUBLIC_ROUTES:
            return None
        if not session:
            if not is_safe or path.startswith(("/api/", "/static/")):
                return _build_error(401, "Sign in first, with POST /api/session.")
            query = request.scope["query_string"].decode("latin-1")
            target = quote(path) + (f"?{query}" if query else "")
            return RedirectResponse(f"/login?{urlencode({'next': target})}", 303)
        token = request.headers.get(CSRF_HEADER, "").encode()
        if not is_safe and not secrets.compare_digest(token, session.csrf_token.encode()):
            return _build_error(403, f"Expected the session's csrf_token in {CSRF_HEADER}. Reload the page.")
        return None

    def _is_known_host(self, host: str, local_address: str) -> bool:
        """The address on which the request arrived is accepted too, because DHCP can change it."""
        try:
            parts = urlsplit(f"//{host}")
            is_well_formed = parts.netloc == host and parts.username is None and parts.port != 0
        except ValueError:
            return False
        return is_well_formed and parts.hostname in (*self._host_names, local_address.removeprefix("::ffff:"))


def _build_error(status_code: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status_code)
