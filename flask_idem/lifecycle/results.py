"""The JSON results of steps, tasks and domain keys."""

import json
from collections.abc import Collection

import flask

from ..errors import UsageError
from ..wire.redaction import refuse_secrets


class Results:
    """Encodes results, and keeps one attempt's declared secrets out of them."""

    def __init__(self, secrets: Collection[str] = ()) -> None:
        self.secrets = frozenset(secrets)
        #: Kept only if there are secrets to look for in them, once the response shows their values.
        self.stored: list[str] = []

    def add_secrets(self, secrets: Collection[str]) -> None:
        self.secrets |= frozenset(secrets)

    def encode(self, value: object, what: str) -> str:
        """The first run gets its result back from this text too, so all runs see the same."""
        try:
            text = flask.json.dumps(value)
        except (TypeError, ValueError) as error:
            raise UsageError(f"The result of {what} must be JSON: {error}.") from error
        return self.vetted(text, f"The result of {what}")

    def vetted(self, text: str, what: str) -> str:
        if self.secrets:
            refuse_secrets(json.loads(text), self.secrets, what)
            self.stored.append(text)
        return text
