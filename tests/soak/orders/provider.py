"""A payment provider whose books are files, so that no rollback or crash takes a payment back."""

import os
from contextlib import suppress
from pathlib import Path

#: A payout of more than this is refused for good.
LIMIT = 7000


class Provider:
    def __init__(self, directory):
        self._directory = Path(directory)

    def pay(self, key, reference, amount):
        """Pay once for each key, and return whether the payout is accepted."""
        is_accepted = amount <= LIMIT
        file = self._directory / f"{key}.{'paid' if is_accepted else 'refused'}"
        with suppress(FileExistsError):
            file.symlink_to(reference)  # One system call, so never half done.
        return is_accepted

    def payments(self):
        """Return the reference of each payment."""
        return self._references("paid")

    def refusals(self):
        """Return the reference of each refusal."""
        return self._references("refused")

    def _references(self, verdict):
        files = self._directory.iterdir()
        return [os.readlink(file) for file in files if file.suffix == f".{verdict}"]
