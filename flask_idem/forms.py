"""The hidden field of ``policies.FORM``. Only this module needs WTForms."""

from typing import Any

from wtforms import HiddenField

from .policies import FORM
from .wire.forms import idempotency_field, issue_key

__all__ = ["IdempotencyField", "idempotency_field"]


class IdempotencyField(HiddenField):  # type: ignore[misc]
    """Renders a new key each time, also when the form is shown again with its errors.

    It is sent as ``key_name``, whatever the form calls it and whatever the form's prefix.
    """

    def __init__(self, *args: Any, key_name: str = FORM.key.name, **options: Any) -> None:
        super().__init__(*args, **options)
        self.name = key_name

    def _value(self) -> str:
        return issue_key()

    def populate_obj(self, obj: object, name: str) -> None:
        """The key is no part of the object that the form edits."""
