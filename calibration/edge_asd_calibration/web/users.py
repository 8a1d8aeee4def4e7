"""The console's users and their Argon2id password hashes, in one file. Imports no web framework."""

import fcntl
import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, get_args

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError
from pydantic import BaseModel, ValidationError

from edge_asd.errors import ConfigError, EdgeAsdError
from edge_asd.utils.files import atomic_write_bytes, chown_to_parent_owner, make_directory

Role = Literal["viewer", "operator", "engineer"]
ROLES: tuple[Role, ...] = get_args(Role)
"""In ascending order: each role includes the permissions of the previous ones."""

MAX_NAME_LENGTH = 64
MIN_PASSWORD_LENGTH, MAX_PASSWORD_LENGTH = 8, 256
_FORMAT = 1
_HASHER = PasswordHasher()


class User(BaseModel, frozen=True):
    role: Role
    password_hash: str


class _UserFile(BaseModel):
    format: int = _FORMAT
    users: dict[str, User]


def get_console_directory(state_dir: Path) -> Path:
    """Return the only directory to which the console writes."""
    return state_dir / "web"


def validate_user_name(name: str) -> str:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise EdgeAsdError(
            f"The user name is {name[:80]!a}. Expected 1 to {MAX_NAME_LENGTH} printable characters, "
            "without a space at the start or end."
        )
    return name


def validate_password(password: str) -> str:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise EdgeAsdError(
            f"The password has {len(password)} characters. "
            f"Expected {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH}."
        )
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in password):
        raise EdgeAsdError("The password has a control character or is not UTF-8. A browser cannot send it.")
    return password


def normalize_text(text: str) -> str:
    """A terminal and a browser can encode one accented letter differently."""
    return unicodedata.normalize("NFC", text)


def verify_password(user: User | None, password: str) -> bool:
    """Takes equally long for an unknown user, so that the response time does not reveal names."""
    if user is None:
        _HASHER.hash(password)
        return False
    with suppress(VerificationError, InvalidHashError):
        return _HASHER.verify(user.password_hash, normalize_text(password))
    return False


class UserStore:
    """Each call reads the file, so a change applies to a running console. No users means no file."""

    def __init__(self, state_dir: Path) -> None:
        self.path = get_console_directory(state_dir) / "users.json"

    def read_users(self) -> dict[str, User]:
        try:
            content = _UserFile.model_validate_json(self.path.read_bytes())
        except FileNotFoundError:
            return {}
        except PermissionError:
            raise ConfigError(f"Permission denied for {self.path}. Use sudo.") from None
        except ValidationError:
            raise ConfigError(f"{self.path} is damaged. Delete it, and add the users again.") from None
        if content.format > _FORMAT:
            raise ConfigError(
                f"{self.path} has format {content.format}, expected at most {_FORMAT}. Upgrade edge-asd."
            )
        return content.users

    def get_user(self, name: str) -> User:
        if not (user := (users := self.read_users()).get(normalize_text(name))):
            raise EdgeAsdError(f"There is no user {name!r}. The users are: {', '.join(users) or 'none'}.")
        return user

    def check_new_name(self, name: str) -> None:
        if normalize_text(validate_user_name(name)) in self.read_users():
            raise EdgeAsdError(f"The user {name!r} exists. Change it with `users password` or `users role`.")

    def add_user(self, name: str, role: Role, password: str) -> None:
        user = User(role=role, password_hash=_hash_password(password))
        with self._edit_users() as users:
            self.check_new_name(name)
            users[normalize_text(name)] = user

    def update_user(self, name: str, role: Role | None = None, password: str | None = None) -> None:
        with self._edit_users() as users:
            user = self.get_user(name)
            password_hash = user.password_hash if password is None else _hash_password(password)
            users[normalize_text(name)] = User(role=role or user.role, password_hash=password_hash)

    def remove_user(self, name: str) -> None:
        self.get_user(name)
        with self._edit_users() as users:
            users.pop(normalize_text(name), None)

    @contextmanager
    def _edit_users(self) -> Iterator[dict[str, User]]:
        make_directory(self.path.parent, 0o700)
        descriptor = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            users = self.read_users()
            yield users
            if users:
                atomic_write_bytes(
                    self.path, _UserFile(users=users).model_dump_json(indent=2).encode(), 0o600
                )
                chown_to_parent_owner(self.path)
            else:
                self.path.unlink(missing_ok=True)
        finally:
            os.close(descriptor)


def _hash_password(password: str) -> str:
    return _HASHER.hash(normalize_text(validate_password(password)))
