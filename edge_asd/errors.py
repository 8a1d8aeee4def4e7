"""Errors that the command line prints as one message, without a traceback."""


class EdgeAsdError(Exception):
    """An error whose message states the value found, the value expected and the corrective action.

    A separate `remedy` is appended to the message, and lets a caller display the two parts separately.
    """

    exit_code = 1

    def __init__(self, message: str, remedy: str | None = None) -> None:
        super().__init__(f"{message}. {remedy}" if remedy else message)
        self.problem = message
        self.remedy = remedy


class ConfigError(EdgeAsdError):
    """An invalid setting, which no retry can fix. The systemd unit does not restart on this exit code."""

    exit_code = 78


class DaemonNotRunningError(EdgeAsdError):
    """The command needs a daemon on the state directory, and none is running."""

    exit_code = 3


class InputError(EdgeAsdError):
    """An unusable recording. Commands report it and continue with the remaining inputs."""
