"""The ``IDEMPOTENCY_*`` settings of one app."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from marshmallow import ValidationError
from marshmallow.fields import Boolean, Float, Function, Integer, String
from marshmallow.validate import Range

from ..errors import UsageError
from ..policies import BUILT_IN, DEFAULT, Policy
from .schemas import describe_faults, schema_of

PREFIX = "IDEMPOTENCY_"
_MIB = 1024 * 1024
_SECONDS = Range(min=0, min_inclusive=False, max=86_400)


def _policy(value: object) -> Policy:
    policy = value if isinstance(value, Policy) else BUILT_IN.get(str(value).strip().upper())
    if policy is None:
        raise ValidationError(f"Must be a Policy or one of {', '.join(BUILT_IN)}.")
    return policy


def _keys(value: object) -> tuple[str, ...]:
    keys = value if isinstance(value, list | tuple) else [value]
    text = ",".join(map(String().deserialize, keys))
    return tuple(text.replace(",", " ").split())


@dataclass(frozen=True)
class Settings:
    policy: Annotated[Policy, Function(deserialize=_policy)] = DEFAULT
    atomic: Annotated[bool, Boolean()] = False
    lease_seconds: Annotated[float, Float(validate=_SECONDS)] = 60
    max_attempt_seconds: Annotated[float, Float(validate=_SECONDS)] = 300
    sweep_seconds: Annotated[float, Float(validate=Range(0, 86_400))] = 30
    poll_seconds: Annotated[float, Float(validate=Range(0, 86_400))] = 1
    resume_seconds: Annotated[float, Float(validate=_SECONDS)] = 300
    key_retention_days: Annotated[
        float | None, Float(allow_none=True, validate=Range(0, 36_500))
    ] = None
    replay_enabled: Annotated[bool, Boolean()] = True
    max_response_bytes: Annotated[int, Integer(validate=Range(1, 512 * _MIB))] = 4 * _MIB
    max_json_bytes: Annotated[int, Integer(validate=Range(1))] = 16 * _MIB
    encryption_keys: Annotated[tuple[str, ...], Function(deserialize=_keys)] = field(
        default=(), repr=False
    )


_SCHEMA = schema_of(Settings)


def load_settings(config: Mapping[str, Any]) -> Settings:
    given = {
        name.removeprefix(PREFIX).lower(): value
        for name, value in config.items()
        if name.startswith(PREFIX)
    }
    try:
        return Settings(**_SCHEMA.load(given))
    except ValidationError as error:
        faults = describe_faults(error.messages_dict, lambda name: PREFIX + name.upper())
        known = ", ".join(PREFIX + name.upper() for name in _SCHEMA.fields)
        # The cause is dropped because it holds the values, encryption keys among them.
        raise UsageError(f"Correct the app's config. {faults} The settings are {known}.") from None
