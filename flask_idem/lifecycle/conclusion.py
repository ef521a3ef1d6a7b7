"""Bringing the store into line with an attempt's fate."""

from collections.abc import Callable
from dataclasses import dataclass

from ..jobs.leases import Leases
from ..signals import log
from ..storage.database import Via
from ..storage.failures import first_line
from ..storage.fence import Overtaken
from ..storage.records import StoredResponse
from .fate import Fate
from .journal import Journal


@dataclass(slots=True)
class Conclusion:
    """Settles the record, and then the reservation. It is safe to repeat until it succeeds."""

    fate: Fate
    journal: Journal
    leases: Leases
    via: Callable[[], Via]
    #: Whether the view has had its say. After a failure, a provider may hold its derived key.
    has_answered: bool
    #: A 307 or 308, for the retries that come to the old address once the key is freed.
    redirect: StoredResponse | None

    def reach(self) -> None:
        """Now if we can, and otherwise in the background."""
        operation = self.journal.operation
        try:
            self._carry_out()
        except Overtaken:
            self.leases.release(operation, self.via())
            # The rival's answer is the key's, unless we have writes of our own to answer for.
            if self.fate is Fate.STORED and not self.journal.has_written:
                raise
        except Exception as error:
            log.warning(
                "%s: record %s is not up to date yet: %r",
                *(operation.route, operation.id.hex(), first_line(error)),
            )
            self.leases.keep_trying(operation, self._carry_out)

    def _carry_out(self) -> None:
        journal = self.journal
        match None if journal.is_overtaken else self.fate:
            case Fate.STORED:
                journal.store_outcome()
                self.leases.let_lapse(journal.operation)
                return
            case Fate.CASE:
                journal.leave_case()
            case Fate.FREED:
                journal.withdraw(unbind=self.has_answered)
                if self.redirect:
                    journal.keep_redirect(self.redirect)
        self.leases.release(journal.operation, self.via())
