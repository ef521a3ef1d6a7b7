"""What the options, the policy and the settings come to, taken together."""

from datetime import timedelta
from enum import Enum

from ..errors import UsageError
from .options import Options, check_together
from .settings import Settings

#: The options that bear on a running attempt, and are used just as they were given.
_PLAIN_OPTIONS = ("scope", "vary", "ignore", "commit", "on_refusal")


class Mode(Enum):
    """What becomes of a view's ``commit()``. The values are those of the ``atomic`` option."""

    #: It is real, and the first one that wrote carries the record.
    DEFAULT = None
    #: It is held, and commits with the response.
    ATOMIC = True
    #: It is real, and a case is opened before the view runs.
    AT_MOST_ONCE = False


class Terms:
    """The terms on which an attempt runs. An option that needs no default is in ``options``."""

    def __init__(self, options: Options, settings: Settings) -> None:
        check_together(options)
        self.options = options
        self.policy = policy = options.get("policy", settings.policy)
        self.required = options.get("required", policy.required)
        self.reads_key = self.required or not policy.ignores_optional_key
        self.stores = self.reads_key and (
            settings.replay_enabled or not policy.follows_replay_switch
        )
        self.wait_seconds = options.get("wait", policy.wait).total_seconds()
        self.retention_ms = self._retention_ms(settings)
        undoes = options.get("on_refusal") == "undo"
        self.mode = Mode(undoes or options.get("atomic", settings.atomic or None))

    def agree_with(self, other: "Terms") -> bool:
        """Whether an attempt that has begun on these terms also meets ``other``."""
        return self._essentials() == other._essentials()

    def _essentials(self) -> dict[str, object]:
        plain = {name: self.options.get(name) or None for name in _PLAIN_OPTIONS}
        return vars(self) | {"options": plain}

    def _retention_ms(self, settings: Settings) -> int | None:
        policy, days = self.policy, settings.key_retention_days
        chosen = self.options.get("retention")
        if chosen is None and days is not None and policy.follows_retention_setting:
            chosen = timedelta(days=days)
            if not chosen and not policy.retention_floor:
                raise UsageError(
                    "IDEMPOTENCY_KEY_RETENTION_DAYS is 0, so every retry would run again."
                )
        retention = policy.retention if chosen is None else chosen
        if retention is None:
            return None
        return max(retention, policy.retention_floor) // timedelta(milliseconds=1)
