"""Sign-in and sign-out."""

from importlib.metadata import version

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from edge_asd_calibration.web.context import ConsoleContext, Context, RequestBody, Viewer
from edge_asd_calibration.web.sessions import Session
from edge_asd_calibration.web.users import MAX_NAME_LENGTH, MAX_PASSWORD_LENGTH, Role

VERSION = version("edge-asd")
router = APIRouter(tags=["session"])


class Credentials(RequestBody):
    name: str = Field(max_length=2 * MAX_NAME_LENGTH)
    password: str = Field(max_length=2 * MAX_PASSWORD_LENGTH)


class SessionInfo(BaseModel):
    name: str
    role: Role
    csrf_token: str = Field(description="The X-CSRF-Token header of every later POST and DELETE")
    box: str
    version: str


def describe_session(session: Session, context: ConsoleContext) -> SessionInfo:
    return SessionInfo(
        name=session.name,
        role=session.user.role,
        csrf_token=session.csrf_token,
        box=context.config.box,
        version=VERSION,
    )


@router.post("/session")
async def sign_in(credentials: Credentials, request: Request, context: Context) -> SessionInfo:
    """Set the session cookie. This is the only route of the API that needs no session."""
    client_address = request.client.host if request.client else "unknown"
    session = await context.sessions.sign_in(credentials.name, credentials.password, client_address)
    if previous_session := request.state.session:
        context.sessions.sign_out(previous_session)
    request.session["id"] = session.id
    return describe_session(session, context)


@router.get("/session")
async def get_session(session: Viewer, context: Context) -> SessionInfo:
    """Return the signed-in user."""
    return describe_session(session, context)


@router.delete("/session", status_code=204)
async def sign_out(session: Viewer, request: Request, context: Context) -> None:
    """End the session."""
    context.sessions.sign_out(session)
    request.session.clear()
