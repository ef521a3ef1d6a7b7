"""Provides the hidden key field for ``policies.FORM``. Only this module needs WTForms."""

from typing import Any

from markupsafe import Markup
from wtforms import HiddenField

from .policies import FORM
from .wire.forms import idempotency_field, issue_key, shown_on_field

__all__ = ["IdempotencyField", "idempotency_field"]


class IdempotencyField(HiddenField):  # type: ignore[misc]
    """A WTForms field that renders a form's idempotency key as a hidden input.

    The key is new each time, unless a view that has written nothing is showing the form again.

    :param args: Positional arguments for WTForms' ``HiddenField``.
    :param key_name: The name under which the key is sent, whatever the form calls this field and
        whatever the form's prefix. It must match the policy's ``FormField``.
    :param options: Keyword arguments for WTForms' ``HiddenField``.
    """

    def __init__(self, *args: Any, key_name: str = FORM.key.name, **options: Any) -> None:
        super().__init__(*args, **options)
        self.name = key_name

    def __call__(self, **attributes: Any) -> Markup:
        return Markup(super().__call__(**attributes)) + shown_on_field(self.name)

    def _value(self) -> str:
        return issue_key(self.name)

    def populate_obj(self, obj: object, name: str) -> None:
        """Do nothing, because the key is not part of the object that the form edits."""
