"""Declares and loads an app's ``IDEMPOTENCY_*`` settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from marshmallow import ValidationError
from marshmallow.fields import Boolean, Float, Function, Integer, String
from marshmallow.validate import Range

from ..errors import UsageError
from ..policies import BUILT_IN, DEFAULT, Policy
from .schemas import describe_errors, schema_of

PREFIX = "IDEMPOTENCY_"
_MIB = 1024 * 1024
_SECONDS = Range(min=0, min_inclusive=False, max=86_400)


def _parse_policy(value: object) -> Policy:
    policy = value if isinstance(value, Policy) else BUILT_IN.get(str(value).strip().upper())
    if policy is None:
        raise ValidationError(f"Must be a Policy or one of {', '.join(BUILT_IN)}.")
    return policy


def _parse_keys(value: object) -> tuple[str, ...]:
    """Read encryption keys from a list, or from a string with commas or spaces between them."""
    keys = value if isinstance(value, list | tuple) else [value]
    text = ",".join(map(String().deserialize, keys))
    return tuple(text.replace(",", " ").split())


@dataclass(frozen=True)
class Settings:
    """One app's settings. Each field is a config name, in lower case and without the prefix."""

    policy: Annotated[Policy, Function(deserialize=_parse_policy)] = DEFAULT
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
    encryption_keys: Annotated[tuple[str, ...], Function(deserialize=_parse_keys)] = field(
        default=(), repr=False
    )


_SCHEMA = schema_of(Settings)


def load_settings(config: Mapping[str, Any]) -> Settings:
    """Read the settings from an app's config, and raise ``UsageError`` for a bad or unknown one."""
    given = {
        name.removeprefix(PREFIX).lower(): value
        for name, value in config.items()
        if name.startswith(PREFIX)
    }
    try:
        return Settings(**_SCHEMA.load(given))
    except ValidationError as error:
        errors = describe_errors(error.messages_dict, lambda name: PREFIX + name.upper())
        known = ", ".join(PREFIX + name.upper() for name in _SCHEMA.fields)
        # The cause is dropped because it holds the values, encryption keys among them.
        raise UsageError(f"Correct the app's config. {errors} The settings are {known}.") from None
