"""The options of ``@idempotent`` and ``protect``, and what they come to for one route."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, TypedDict

from marshmallow import Schema, ValidationError, fields
from marshmallow.validate import OneOf

from .errors import UsageError
from .identity import Scope
from .policies import Policy
from .settings import Settings, describe_faults


class Options(TypedDict, total=False):
    scope: Callable[[], Scope | None]
    policy: Policy
    required: bool
    retention: timedelta
    secrets: Collection[str]
    wait: timedelta
    on_refusal: Literal["undo", "keep"]
    commit: bool
    atomic: bool
    document_as_optional: bool
    skip_decorators: bool


def _must_be(what: str, test: Callable[[object], bool]) -> fields.Raw:
    def validate(value: object) -> None:
        if not test(value):
            raise ValidationError(f"Must be {what}.")

    return fields.Raw(validate=validate)


def _flag() -> fields.Raw:
    return _must_be("True or False", lambda value: isinstance(value, bool))


class _OptionsSchema(Schema):
    scope = _must_be("a function that returns the caller's id", callable)
    policy = _must_be("a Policy, such as policies.OPERATOR", lambda v: isinstance(v, Policy))
    required = _flag()
    retention = _must_be(
        "a positive timedelta of at most 100 years",
        lambda v: isinstance(v, timedelta) and timedelta(0) < v <= timedelta(days=36_525),
    )
    secrets = fields.List(fields.String())
    wait = _must_be("a timedelta", lambda v: isinstance(v, timedelta) and v >= timedelta(0))
    on_refusal = fields.String(validate=OneOf(["undo", "keep"]))
    commit = _flag()
    atomic = _flag()
    document_as_optional = _flag()
    skip_decorators = _flag()


def check_options(options: Options) -> Options:
    if options and (faults := _OptionsSchema().validate(options)):
        raise UsageError(
            f"Correct these options. {describe_faults(faults, str)}"
            f" The options are {', '.join(Options.__annotations__)}."
        )
    return options


@dataclass(frozen=True, slots=True)
class Route:
    """How one method of one endpoint is guarded."""

    scope: Callable[[], Scope | None]
    policy: Policy
    required: bool
    #: Whether the route reads a key at all, and whether it then stores an outcome.
    reads_key: bool
    stores: bool
    retention_ms: int | None
    secrets: frozenset[str] = field(compare=False)
    wait_seconds: float
    on_refusal: Literal["undo", "keep"] | None
    commit: bool
    atomic: bool
    document_as_optional: bool = field(compare=False)
    #: What it was resolved from. With no decorations, the hook pair guards it.
    options: Options = field(compare=False)
    decorations: Collection[object] = field(compare=False)

    @classmethod
    def resolve(
        cls, options: Options, settings: Settings, decorations: Collection[object]
    ) -> "Route":
        policy = options.get("policy", settings.policy)
        required = options.get("required", policy.required)
        atomic = options.get("atomic", True)
        if not atomic and options.get("on_refusal") == "undo":
            raise UsageError(
                "With atomic=False commits are real, so on_refusal can only be 'keep'."
            )
        return cls(
            scope=options["scope"],
            policy=policy,
            required=required,
            reads_key=required or not policy.ignores_optional_key,
            stores=settings.replay_enabled or not policy.follows_replay_switch,
            retention_ms=_retention_ms(options.get("retention"), policy, settings),
            secrets=frozenset(options.get("secrets", ())),
            wait_seconds=options.get("wait", policy.wait).total_seconds(),
            on_refusal=options.get("on_refusal"),
            commit=options.get("commit", False),
            atomic=atomic,
            document_as_optional=options.get("document_as_optional", False),
            options=options,
            decorations=decorations,
        )


def _retention_ms(chosen: timedelta | None, policy: Policy, settings: Settings) -> int | None:
    days = settings.key_retention_days
    if chosen is None and days is not None and policy.follows_retention_setting:
        chosen = timedelta(days=days)
        if not chosen and not policy.retention_floor:
            raise UsageError("IDEMPOTENCY_KEY_RETENTION_DAYS is 0, so every retry would run again.")
    retention = policy.retention if chosen is None else chosen
    if retention is None:
        return None
    return max(retention, policy.retention_floor) // timedelta(milliseconds=1)
