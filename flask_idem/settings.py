"""The ``IDEMPOTENCY_*`` settings of one app."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from marshmallow import Schema, ValidationError, fields
from marshmallow.validate import Range

from .errors import UsageError
from .policies import BUILT_IN, DEFAULT, Policy

PREFIX = "IDEMPOTENCY_"
_MIB = 1024 * 1024
_SECONDS = Range(min=0, min_inclusive=False, max=86_400)


@dataclass(frozen=True)
class Settings:
    policy: Policy = DEFAULT
    lease_seconds: float = 60
    max_attempt_seconds: float = 300
    sweep_seconds: float = 30
    key_retention_days: float | None = None
    replay_enabled: bool = True
    max_response_bytes: int = 4 * _MIB
    max_json_bytes: int = 16 * _MIB
    encryption_keys: tuple[str, ...] = field(default=(), repr=False)


def _policy(value: object) -> Policy:
    policy = value if isinstance(value, Policy) else BUILT_IN.get(str(value).strip().upper())
    if policy is None:
        raise ValidationError(f"Must be a Policy or one of {', '.join(BUILT_IN)}.")
    return policy


def _keys(value: object) -> tuple[str, ...]:
    keys = value if isinstance(value, list | tuple) else [value]
    text = ",".join(map(fields.String().deserialize, keys))
    return tuple(text.replace(",", " ").split())


class _SettingsSchema(Schema):
    policy = fields.Function(deserialize=_policy)
    lease_seconds = fields.Float(validate=_SECONDS)
    max_attempt_seconds = fields.Float(validate=_SECONDS)
    sweep_seconds = fields.Float(validate=Range(min=0, max=86_400))
    key_retention_days = fields.Float(allow_none=True, validate=Range(min=0, max=36_500))
    replay_enabled = fields.Boolean()
    max_response_bytes = fields.Integer(validate=Range(min=1, max=512 * _MIB))
    max_json_bytes = fields.Integer(validate=Range(min=1))
    encryption_keys = fields.Function(deserialize=_keys)


def load_settings(config: Mapping[str, Any]) -> Settings:
    given = {
        name.removeprefix(PREFIX).lower(): value
        for name, value in config.items()
        if name.startswith(PREFIX)
    }
    schema = _SettingsSchema()
    try:
        return Settings(**schema.load(given))
    except ValidationError as error:
        faults = describe_faults(error.messages_dict, lambda name: PREFIX + name.upper())
        known = ", ".join(PREFIX + name.upper() for name in schema.fields)
        # The cause is dropped because it holds the values, encryption keys among them.
        raise UsageError(f"Correct the app's config. {faults} The settings are {known}.") from None


def describe_faults(faults: Mapping[str, Any], spell: Callable[[str], str]) -> str:
    return " ".join(
        f"{spell(name)}: {' '.join(fault) if isinstance(fault, list) else fault}"
        for name, fault in faults.items()
    )
