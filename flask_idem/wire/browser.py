"""Finds a view's changes to ``flask.session``, undoes them, or applies them on a replay."""

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import flask
from flask.sessions import SessionMixin, session_json_serializer

from ..storage.records import SessionChange

_ABSENT = object()


class SessionSnapshot:
    """Copies ``flask.session`` before the view, so that its changes can be listed or undone."""

    def __init__(self) -> None:
        self._session = _session()
        self._before = {name: _copy(value) for name, value in self._session.items()}

    def changes(self) -> list[SessionChange]:
        changes = []
        for name, before, after in self._differences():
            # A server-side session may hold what JSON cannot, and such a value is not replayed.
            with suppress(TypeError, ValueError):
                changes.append(SessionChange(name, _text(before), _text(after)))
        return changes

    def restore(self) -> None:
        for name, before, _ in self._differences():
            _put(self._session, name, before)

    def _differences(self) -> list[tuple[str, Any, Any]]:
        if not (self._before or self._session):
            return []
        now = dict(self._session.items())
        pairs = (
            (name, self._before.get(name, _ABSENT), now.get(name, _ABSENT))
            for name in self._before.keys() | now.keys()
        )
        return [(name, old, new) for name, old, new in pairs if old is not new and old != new]


def apply_changes(changes: Iterable[SessionChange]) -> None:
    """Apply each change whose entry still has its earlier value, so no newer change is lost."""
    for change in changes:
        if flask.session.get(change.name, _ABSENT) == _value(change.before):
            _put(flask.session, change.name, _value(change.after))


def _session() -> SessionMixin:
    # Through flask.session it would count as read, and the response would gain a Vary: Cookie.
    contexts: Any = flask.globals
    context = vars(contexts.app_ctx._get_current_object())
    if "_session" not in context:  # Until Flask 3.2, a request has a context of its own.
        context = vars(contexts.request_ctx._get_current_object())
    session: SessionMixin = context.get("_session", context.get("session"))
    return session


def _copy(value: Any) -> Any:
    return deepcopy(value) if isinstance(value, dict | list | set) else value


def _text(value: Any) -> str | None:
    return None if value is _ABSENT else session_json_serializer.dumps(value)


def _value(text: str | None) -> Any:
    return _ABSENT if text is None else session_json_serializer.loads(text)


def _put(session: SessionMixin, name: str, value: Any) -> None:
    if value is _ABSENT:
        session.pop(name, None)
    else:
        session[name] = value
