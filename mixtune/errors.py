"""Errors that are shown as one plain message, never as a traceback."""

__all__ = ["RunError", "UserError"]


class UserError(Exception):
    """The spec, the data or the command is wrong, so trying again cannot help. Exit code 2.

    The message names the place and the fix. `param` is the setting at fault, such as `sources[0].path`.
    """

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class RunError(Exception):
    """The work failed for a known reason that is not in the spec, such as a full disk. Exit code 1."""
