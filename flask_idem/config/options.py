"""Declares and validates the keyword options of the public API.

Each ``TypedDict`` serves two readers: type checkers use its types, and ``check_against`` uses the
marshmallow field in each annotation. The public function's docstring says what the options mean.
"""

import re
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, TypedDict
from uuid import UUID

from marshmallow import ValidationError
from marshmallow.fields import Integer, List, Raw, String
from marshmallow.validate import Length, OneOf, Range, Regexp
from sqlalchemy.orm import Session, scoped_session

from ..errors import UsageError
from ..policies import Policy
from .schemas import describe_errors, schema_of

_SURROGATE = re.compile("[\ud800-\udfff]")
MILLISECOND = timedelta(milliseconds=1)
Id = str | int | UUID
Scope = Id | tuple[Id, ...]
AnySession = Session | scoped_session[Any]


def _must_be(what: str, test: Callable[[Any], bool], *, or_none: bool = False) -> Raw:
    """Build a field that accepts the values which pass ``test``. ``what`` describes them."""

    def validate(value: object) -> None:
        if not test(value):
            raise ValidationError(f"Must be {what}.")

    return Raw(validate=validate, allow_none=or_none)


def _flag(*, or_none: bool = False) -> Raw:
    return _must_be("True or False", lambda value: isinstance(value, bool), or_none=or_none)


def is_duration(value: object) -> bool:
    return isinstance(value, timedelta) and timedelta(0) <= value <= timedelta(days=36_525)


def _duration(least: timedelta) -> Raw:
    return _must_be(
        "a positive timedelta of at most 100 years" if least else "a timedelta from 0 to 100 years",
        lambda value: is_duration(value) and value >= least,
    )


def _names() -> "List[str]":  # Not generic before marshmallow 4.
    is_path = Regexp(r"(?!\$(\[|\.?$)).", error="Name a field, as in meta.traceId or $.id.")
    return List(String(validate=is_path))


class Options(TypedDict, total=False):
    """The options of ``@idempotent`` and ``Idempotency.protect``."""

    scope: Annotated[
        Callable[[], Scope | None], _must_be("a function that returns the caller's id", callable)
    ]
    policy: Annotated[
        Policy, _must_be("a Policy, such as policies.OPERATOR", lambda v: isinstance(v, Policy))
    ]
    required: Annotated[bool, _flag()]
    retention: Annotated[timedelta, _duration(least=MILLISECOND)]
    wait: Annotated[timedelta, _duration(least=timedelta(0))]
    vary: Annotated[Collection[str], _names()]
    ignore: Annotated[Collection[str], _names()]
    secrets: Annotated[Collection[str], _names()]
    commit: Annotated[bool, _flag()]
    atomic: Annotated[bool | None, _flag(or_none=True)]
    on_refusal: Annotated[Literal["undo", "keep"], String(validate=OneOf(["undo", "keep"]))]
    recover: Annotated[Callable[[Any], object], _must_be("a function of the case", callable)]
    document_as_optional: Annotated[bool, _flag()]
    skip_decorators: Annotated[bool, _flag()]
    repeat_decorators: Annotated[bool, _flag()]


class TaskOptions(TypedDict, total=False):
    """The options of ``Idempotency.task``."""

    name: Annotated[str, String(validate=Length(1, 200))]
    atomic: Annotated[bool | None, _flag(or_none=True)]
    retries: Annotated[int, Integer(strict=True, validate=Range(0, 10_000))]
    backoff: Annotated[
        timedelta | Callable[[int, BaseException], timedelta],
        _must_be(
            "a timedelta from 0 to 100 years, or a function",
            lambda v: callable(v) or is_duration(v),
        ),
    ]
    on_give_up: Annotated[Any, Raw()]


class UsingOptions(TypedDict, total=False):
    """The options of ``Task.using``."""

    key: Annotated[Scope, Raw()]
    retention: Annotated[timedelta, _duration(least=MILLISECOND)]
    delay: Annotated[timedelta, _duration(least=timedelta(0))]
    caller: Annotated[Scope, Raw()]
    session: Annotated[AnySession | None, Raw(allow_none=True)]


class OnceOptions(TypedDict, total=False):
    """The options of ``Idempotency.once``."""

    payload: Annotated[Any, Raw(allow_none=True)]
    session: Annotated[AnySession | None, Raw(allow_none=True)]
    retention: Annotated[timedelta, _duration(least=MILLISECOND)]


def check_storable(text: str, what: str) -> str:
    """Return ``text``, or raise ``UsageError`` if it could not be stored as UTF-8."""
    if _SURROGATE.search(str(text)):
        raise UsageError(f"{what} has a lone surrogate, which cannot be stored: {text!a}.")
    return text


def check_options(options: Options) -> Options:
    """Return a view's options, or raise ``UsageError`` if they are invalid or contradictory."""
    check_against(Options, options)
    check_together(options)
    return options


def check_against(declaration: type, options: Mapping[str, Any]) -> None:
    """Raise ``UsageError`` if an option is unknown to ``declaration`` or has an invalid value."""
    if options and (errors := schema_of(declaration).validate(options)):
        raise UsageError(
            f"Correct these options. {describe_errors(errors, str)}"
            f" The options are {', '.join(declaration.__annotations__)}."
        )


def check_together(options: Options) -> None:
    """Raise ``UsageError`` if options that are each valid contradict one another."""
    if options.get("atomic") is False and options.get("on_refusal") == "undo":
        raise UsageError("With atomic=False commits are real, so on_refusal can only be 'keep'.")
