"""Keeps an error that fails the attempt even if the view catches it."""

from typing import NoReturn


class FatalError:
    """Keeps the first such error, so that each later commit and the answer can raise it again."""

    error: Exception | None = None

    def keep(self, error: Exception) -> None:
        self.error = self.error or error

    def throw(self, error: Exception, cause: BaseException | None = None) -> NoReturn:
        """Keep ``error`` and raise it."""
        self.keep(error)
        raise error from cause or error.__cause__

    def check(self) -> None:
        """Raise the error that was kept, if there is one."""
        if self.error is not None:
            raise self.error
