"""Assembles the ASGI application: routes, middleware and error responses."""

import secrets
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import APIKeyCookie, APIKeyHeader
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.sessions import SessionMiddleware

from edge_asd.config.schema import Config
from edge_asd.errors import DaemonNotRunningError, EdgeAsdError
from edge_asd_calibration.web import pages
from edge_asd_calibration.web.context import ConsoleContext
from edge_asd_calibration.web.guards import CSRF_HEADER, AccessGuard
from edge_asd_calibration.web.routes import banks, events, exports, machines, session
from edge_asd_calibration.web.sessions import MAX_SESSION_AGE_S

MAX_BODY_BYTES = 16_384
_DESCRIPTION = f"""Sign in with POST /api/session, which sets a cookie and returns `csrf_token`. Send that
token in the {CSRF_HEADER} header of every POST and DELETE. A route needs the role viewer unless it names
another. A request body has at most {MAX_BODY_BYTES} bytes."""
_ERROR_DESCRIPTIONS = {
    400: "The Host header or the body is malformed",
    401: "No session, or wrong credentials",
    403: "The role is too low, or the CSRF token or the Origin is wrong",
    404: "No such machine, event, clip or job",
    409: "The command was refused",
    422: "An argument is invalid",
    429: "Too many failed sign-ins",
    503: "The daemon is not running, or a file is unreadable",
}


class ErrorBody(BaseModel):
    detail: str


def create_app(config: Config) -> FastAPI:
    context = ConsoleContext(config)
    # Cookies ignore the port, so two consoles behind one address need different names.
    cookie_name = f"edge-asd-{config.web.port}"
    app = FastAPI(
        title="edge-asd",
        description=_DESCRIPTION,
        version=session.VERSION,
        openapi_url="/api/openapi.json",
        docs_url=None,  # These two pages load their scripts from a CDN.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        middleware=[
            Middleware(RequestBodyLimitMiddleware, MAX_BODY_BYTES),
            Middleware(
                SessionMiddleware,
                secrets.token_urlsafe(),
                cookie_name,
                MAX_SESSION_AGE_S,
                https_only=config.web.uses_tls or (config.web.url or "").startswith("https:"),
            ),
            Middleware(AccessGuard, config.web, context.sessions),
            Middleware(GZipMiddleware, minimum_size=2000, compresslevel=3),
        ],
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError, EdgeAsdError, OSError), _render_error
        ),
    )
    app.state.context = context
    # These only describe the credentials in the schema. AccessGuard checks them.
    schemes = (
        APIKeyCookie(name=cookie_name, auto_error=False),
        APIKeyHeader(name=CSRF_HEADER, auto_error=False),
    )
    responses: dict[int | str, dict[str, Any]] = {
        status: {"model": ErrorBody, "description": text} for status, text in _ERROR_DESCRIPTIONS.items()
    }
    for module in session, machines, events, banks, exports:
        app.include_router(
            module.router,
            prefix="/api",
            responses=responses,
            dependencies=[Depends(item) for item in schemes],
        )
    pages.add_pages(app)
    return app


async def _render_error(request: Request, error: Exception) -> Response:
    status_code, detail, headers = 409, str(error), None
    match error:
        case HTTPException():
            status_code, detail, headers = error.status_code, error.detail, error.headers
        case RequestValidationError():
            # The value is omitted, because it can be a password.
            problem = error.errors()[0]
            key = ascii(".".join(map(str, problem["loc"])))[1:-1][:80]
            status_code, detail = 422, f"{key}: {problem['msg'].removeprefix('Value error, ')}."
        case DaemonNotRunningError():
            status_code, detail = 503, "The monitoring service is not running."
        case OSError():
            status_code = 503
    detail = detail.encode(errors="replace").decode()
    if request.scope["path"].startswith(("/api/", "/static/")):
        return JSONResponse({"detail": detail}, status_code, headers)
    return pages.render_page(request, "error.html", status_code, status=status_code, detail=detail)
