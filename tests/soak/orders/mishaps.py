"""Exceptions and pauses that the plan lays in an operation's way, in whichever process it runs."""

import os
import time
from pathlib import Path

from tests.soak.app import PAUSE_SECONDS


class Mishaps:
    """Each is a file, and happens once: to the process that removes it."""

    def __init__(self, directory):
        self._directory = Path(directory)

    def lay(self, checkout):
        if checkout.raises_at:
            self._file("raise", checkout.raises_at, checkout.key).touch()
        if checkout.fault:
            self._file("pause", checkout.fault.moment, checkout.key).touch()

    def meet(self, moment, key):
        if self._take("raise", moment, key):
            raise RuntimeError(f"The plan asked for this exception {moment}.")
        if self._take("pause", moment, key):
            (self._directory / f"{key}.{os.getpid()}").touch()  # The injector looks for this.
            time.sleep(PAUSE_SECONDS)

    def _take(self, *mishap):
        try:
            self._file(*mishap).unlink()
        except FileNotFoundError:
            return False
        return True

    def _file(self, what, moment, key):
        return self._directory / f"{what} {moment} {key}"
