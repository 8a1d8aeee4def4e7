"""Sign-in, with a limit on failures, and the server-side record that makes a session revocable."""

import asyncio
import logging
import math
import secrets
import time
from dataclasses import dataclass, field

from fastapi import HTTPException
from limits import parse
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter
from starlette.concurrency import run_in_threadpool

from edge_asd_calibration.web.users import User, UserStore, normalize_text, verify_password

log = logging.getLogger(__name__)

IDLE_TIMEOUT_S = 12 * 3600
MAX_SESSION_AGE_S = 30 * 86_400
MAX_SESSIONS_PER_USER = 50
# One client reaches its own limits long before it could lock a user out on other clients.
_LIMIT_PER_CLIENT_AND_NAME = parse("5 per 5 minutes")
_LIMIT_PER_CLIENT = parse("20 per 5 minutes")
_LIMIT_PER_NAME = parse("100 per hour")


@dataclass
class Session:
    name: str
    user: User
    id: str = field(default_factory=secrets.token_urlsafe)
    csrf_token: str = field(default_factory=secrets.token_urlsafe)
    last_used_s: float = field(default_factory=time.monotonic)

    @property
    def audit_name(self) -> str:
        """The suffix distinguishes a console user from the box's accounts and from MQTT clients."""
        return f"{self.name} (web)"


class SessionStore:
    """For use in the event loop only. Sessions end with the process."""

    def __init__(self, users: UserStore) -> None:
        self._users = users
        self._sessions: dict[str, Session] = {}
        self._limiter = MovingWindowRateLimiter(MemoryStorage())
        # Concurrent attempts would bypass the limits, and each hash takes 64 MiB.
        self._sign_in_lock = asyncio.Lock()

    async def sign_in(self, name: str, password: str, client_address: str) -> Session:
        """Raise HTTPException 401 for wrong credentials, and 429 after too many failures."""
        name = normalize_text(name.strip())
        limits = (
            (_LIMIT_PER_CLIENT_AND_NAME, client_address, name),
            (_LIMIT_PER_CLIENT, client_address),
            (_LIMIT_PER_NAME, name),
        )
        async with self._sign_in_lock:
            for limit in limits:
                if not self._limiter.test(*limit):
                    wait_s = max(
                        1, math.ceil(self._limiter.get_window_stats(*limit).reset_time - time.time())
                    )
                    detail = f"Too many failed sign-ins. Try again in {math.ceil(wait_s / 60)} min."
                    raise HTTPException(429, detail, {"Retry-After": str(wait_s)})
            user = self._users.read_users().get(name)
            if not await run_in_threadpool(verify_password, user, password) or not user:
                for limit in limits:
                    self._limiter.hit(*limit)
                # An unknown name may be a password that was typed into the wrong field.
                log.warning(
                    "Failed sign-in of %s from %s", name if user else "an unknown user", client_address
                )
                raise HTTPException(401, "The name or the password is wrong.")
            self._limiter.clear(*limits[0])
        user_sessions = [session for session in self._sessions.values() if session.name == name]
        if len(user_sessions) >= MAX_SESSIONS_PER_USER:
            self.sign_out(min(user_sessions, key=lambda session: session.last_used_s))
        session = Session(name, user)
        self._sessions[session.id] = session
        log.info("%s signed in from %s", name, client_address)
        return session

    def sign_out(self, session: Session) -> None:
        self._sessions.pop(session.id, None)

    def resume_session(self, session_id: str | None) -> Session | None:
        """Return the session with its user's current role. A new password or a removal ends it."""
        if not (session := self._sessions.get(session_id or "")):
            return None
        user, now_s = self._users.read_users().get(session.name), time.monotonic()
        is_expired = now_s - session.last_used_s > IDLE_TIMEOUT_S
        if is_expired or not user or user.password_hash != session.user.password_hash:
            self.sign_out(session)
            return None
        session.user, session.last_used_s = user, now_s
        return session
