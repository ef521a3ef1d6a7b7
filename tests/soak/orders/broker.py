"""A message broker made of files. It delivers a message until a consumer acknowledges it."""

import fcntl
import json
import uuid
from contextlib import suppress
from pathlib import Path


class Broker:
    def __init__(self, directory):
        self._directory = Path(directory)

    def publish(self, message):
        """Queue one delivery of the message, and return its name."""
        name = uuid.uuid4().hex
        self._write(self._directory / f"{name}.waiting", message)
        return name

    def acknowledgement(self, name):
        """Return what the consumer said of this delivery, or `None` while it waits."""
        with suppress(FileNotFoundError):
            return json.loads((self._directory / f"{name}.acknowledged").read_text())
        return None

    def deliver(self, handle):
        """Give `handle` each free delivery. Any result but `None` acknowledges it.

        A delivery is locked while it is handled, and the death of its consumer frees it.
        """
        for path in list(self._directory.glob("*.waiting")):
            with suppress(FileNotFoundError, BlockingIOError), path.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if path.exists() and (result := handle(json.load(file))) is not None:
                    self._write(path.with_suffix(".acknowledged"), result)
                    path.unlink()

    @staticmethod
    def _write(path, value):
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(value))
        draft.rename(path)  # So that nobody reads half of it.
