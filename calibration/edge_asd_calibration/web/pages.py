"""The HTML pages and their static files. A page loads its data from the API."""

import re
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from jinja2 import Environment, PackageLoader, StrictUndefined

from edge_asd_calibration.web.context import PathMachine
from edge_asd_calibration.web.routes.events import PathEvent
from edge_asd_calibration.web.routes.session import describe_session

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_router = APIRouter(include_in_schema=False)


def add_pages(app: FastAPI) -> None:
    app.include_router(_router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))


def render_page(request: Request, template_name: str, status_code: int = 200, **values: Any) -> Response:
    context, session = request.app.state.context, request.state.session
    html = _TEMPLATES.get_template(template_name).render(
        session=session and describe_session(session, context).model_dump(), box=context.config.box, **values
    )
    return HTMLResponse(html, status_code)


@_router.get("/login")
def show_login(request: Request, next_path: Annotated[str, Query(alias="next")] = "/") -> Response:
    # A browser reads //host and /\host as another site.
    if not re.fullmatch(r"/(?![/\\])[!-~]*", next_path):
        next_path = "/"
    if request.state.session:
        return RedirectResponse(next_path, 303)
    return render_page(request, "login.html", next=next_path)


@_router.get("/")
def show_overview(request: Request) -> Response:
    return render_page(request, "overview.html")


@_router.get("/machines/{machine_id}")
def show_machine(request: Request, machine: PathMachine) -> Response:
    return render_page(request, "machine.html", machine_id=machine.id)


@_router.get("/machines/{machine_id}/commissioning")
def show_commissioning(request: Request, machine: PathMachine) -> Response:
    return render_page(request, "commissioning.html", machine_id=machine.id)


@_router.get("/events")
def show_events(request: Request) -> Response:
    return render_page(request, "events.html")


@_router.get("/events/{event_id}")
def show_event(request: Request, event: PathEvent) -> Response:
    return render_page(request, "event.html", event_id=event.id)
