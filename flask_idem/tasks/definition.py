"""Holds a task's function and options, and encodes the arguments of its calls."""

import inspect
import random
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from flask import current_app

from ..config.options import Options, TaskOptions, check_against, check_storable, is_duration
from ..errors import UsageError
from ..signals import log
from ..storage import identity, values

MAX_ARGUMENT_BYTES = 1024 * 1024
_FIRST_BACKOFF, _LONGEST_BACKOFF = timedelta(seconds=1), timedelta(hours=1)
#: The module's own generator is the app's, which may have seeded it.
_jitter = random.SystemRandom()


class Definition:
    """Holds a declared task. ``Task`` adds the methods that an app calls."""

    def __init__(self, function: Callable[..., Any], options: TaskOptions) -> None:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise UsageError("@idem.task takes a function, and options by keyword.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError("A task must not yield, since calling it would not run its body.")
        check_against(TaskOptions, options)
        self.function = function
        self.name = check_storable(options.get("name", function.__name__), "A task's name")
        self.retries = options.get("retries", 20)
        self.backoff = options.get("backoff", _FIRST_BACKOFF)
        self.on_give_up: Definition | None = options.get("on_give_up")
        if not isinstance(self.on_give_up, Definition | None):
            raise UsageError("on_give_up takes another task. Declare that one with @idem.task.")
        #: The options of each attempt that runs it.
        self.attempt_options = Options(commit=True)
        if "atomic" in options:
            self.attempt_options["atomic"] = options["atomic"]
        self._signature = inspect.signature(function)

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Return the arguments as text to store. Raise if they do not fit or cannot be stored."""
        what = f"The arguments of task {self.name!r}"
        self._signature.bind(*args, **kwargs)
        try:
            text = values.encode([args, kwargs], allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(
                f"{what} must be JSON, Decimal, UUID, date or datetime values: {error}. Pass ids,"
                " not objects."
            ) from None
        if len(text) > MAX_ARGUMENT_BYTES:
            raise UsageError(f"{what} are over {MAX_ARGUMENT_BYTES} bytes. Pass ids, not content.")
        if other := self.on_give_up:
            try:
                other._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise UsageError(
                    f"{what} do not fit its on_give_up task {other.name!r}: {error}."
                ) from None
        return text

    def fingerprint(self, task_id: bytes, arguments: str) -> bytes:
        """Hash the arguments that the function would get. Stored keys depend on every byte of this.

        It does not matter whether an argument is passed by position, by name or by its default. So
        a key outlives the renaming of a positional parameter, and the addition of an optional one.
        """
        args, kwargs = values.decode(arguments)
        given = self._signature.bind(*args, **kwargs).arguments
        by_place = {
            name if parameter.kind is parameter.KEYWORD_ONLY else str(position): given[name]
            for position, (name, parameter) in enumerate(self._signature.parameters.items())
            if name in given and repr(given[name]) != repr(parameter.default)
        }
        return identity.digest((task_id, values.encode(by_place, sort_keys=True)))

    def pause_after(self, tries: int, error: BaseException) -> timedelta:
        """Return how long to wait before the next try."""
        first = self.backoff
        if callable(first):
            try:
                if not is_duration(pause := first(tries, error)):
                    raise TypeError(
                        f"It must return a timedelta from 0 to 100 years, not {pause!r}."
                    )
                return pause
            except Exception:
                log.exception("The backoff function of task %r failed.", self.name)
                first = _FIRST_BACKOFF
        # The pause doubles with each try. Jitter keeps tasks that failed together from staying so.
        longest = max(first, _LONGEST_BACKOFF).total_seconds()
        seconds = min(first.total_seconds() * 2 ** min(tries - 1, 40), longest)
        return timedelta(seconds=seconds * _jitter.uniform(0.75, 1))

    def call(self, arguments: str) -> Any:
        """Call the function with arguments decoded from text, so that every run gets the same."""
        args, kwargs = values.decode(arguments)
        return current_app.ensure_sync(self.function)(*args, **kwargs)
