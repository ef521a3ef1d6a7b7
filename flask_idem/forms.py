"""The hidden field of ``policies.FORM``. Only this module needs WTForms."""

from typing import Any

from markupsafe import Markup
from wtforms import HiddenField

from .policies import FORM
from .wire.forms import idempotency_field, issue_key, shown_on_field

__all__ = ["IdempotencyField", "idempotency_field"]


class IdempotencyField(HiddenField):  # type: ignore[misc]
    """Renders a new key, unless a view that has written nothing is showing the form again.

    It is sent as ``key_name``, whatever the form calls it and whatever the form's prefix.
    """

    def __init__(self, *args: Any, key_name: str = FORM.key.name, **options: Any) -> None:
        super().__init__(*args, **options)
        self.name = key_name

    def __call__(self, **attributes: Any) -> Markup:
        return Markup(super().__call__(**attributes)) + shown_on_field(self.name)

    def _value(self) -> str:
        return issue_key(self.name)

    def populate_obj(self, obj: object, name: str) -> None:
        """The key is no part of the object that the form edits."""
