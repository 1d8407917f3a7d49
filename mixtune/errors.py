"""Errors that are shown as one plain message, never as a traceback."""

from collections.abc import Sequence

__all__ = ["RunError", "UserError"]


class UserError(Exception):
    """The spec, the data or the command is wrong, so trying again cannot help. Exit code 2.

    The message names the place and the fix. `param` is the setting at fault, such as `sources[0].path`.
    """

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self._parts: list[UserError] = []

    @property
    def parts(self) -> "list[UserError]":
        """One error for each setting at fault."""
        return self._parts or [self]

    @staticmethod
    def of_all(errors: "Sequence[UserError]") -> "UserError":
        """One error with a line for each of the first ten."""
        joined = UserError("\n".join(error.message for error in errors[:10]), errors[0].param)
        joined._parts = list(errors[:10])
        return joined


class RunError(Exception):
    """The work failed for a known reason that is not in the spec, such as a full disk. Exit code 1."""
