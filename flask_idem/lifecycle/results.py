"""Encodes the results of steps, tasks and domain keys."""

import dataclasses
import json
from collections.abc import Collection
from typing import Any

import flask

from ..errors import UsageError
from ..storage import values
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
        """Return the text to store. The first run gets its result from that, as later ones do."""
        try:
            text = values.encode(value, _convert_with_apps_json)
        except Exception as error:  # The app's JSON provider may raise anything.
            raise UsageError(f"The result of {what} must be JSON: {error}.") from error
        return self.vetted(text, f"The result of {what}")

    def vetted(self, text: str, what: str) -> str:
        """Return ``text``, or raise if it holds a field that is declared secret."""
        if self.secrets:
            refuse_secrets(values.decode(text), self.secrets, what)
            self.stored.append(text)
        return text


def _convert_with_apps_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)  # Here, so that its fields keep their types.
    return json.loads(flask.json.dumps(value))
