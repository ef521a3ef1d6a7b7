"""Combines a route's or a task's options, its policy and the app's settings into ``Terms``."""

from datetime import timedelta
from enum import Enum

from ..errors import UsageError
from .options import MILLISECOND, Options, check_together
from .settings import Settings

#: The options that affect a running attempt, but have no attribute of their own on ``Terms``.
_PLAIN_OPTIONS = ("scope", "vary", "ignore", "commit", "on_refusal", "recover")


class Mode(Enum):
    """Says how a view's ``commit()`` is treated. The values are those of the ``atomic`` option."""

    #: Commits are real, and the first one that has a write also commits the key's record.
    DEFAULT = None
    #: Commits are held, and become one real commit together with the response.
    ATOMIC = True
    #: Commits are real, and a recovery case is opened before the view runs.
    AT_MOST_ONCE = False


class Terms:
    """The configuration under which an attempt runs, with every default filled in.

    An option overrides the settings and the policy. Options that have no such default are read
    straight from ``options``.

    :ivar required: Whether a request without a key is refused.
    :ivar reads_key: Whether a key that is sent is read and checked.
    :ivar stores: Whether outcomes are stored. If not, a retry runs again.
    :ivar retention_ms: How long an outcome is kept, or ``None`` for ever.
    """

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

    def for_recovery(self, settings: Settings) -> "Terms":
        """Return the terms for ``recover``, which has nothing to commit, hold or undo."""
        options = self.options | Options(commit=False, atomic=None)
        options.pop("on_refusal", None)
        return Terms(options, settings)

    def agree_with(self, other: "Terms") -> bool:
        """Return whether an attempt would behave the same under ``other`` as under these terms."""
        return self._comparable() == other._comparable()

    def _comparable(self) -> dict[str, object]:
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
        return max(retention, policy.retention_floor) // MILLISECOND
