"""Ways to take a guarantee away from outside the library, to show that the checker notices."""

import sqlalchemy as sa

SHARED_TRANSACTION = "shared-transaction"
FENCE = "fence"
RENEWAL = "renewal"
EXPIRY = "expiry"
EARLY_CASE = "early-case"  # The app leaves out atomic=False, which the checker still expects.
GUARANTEES = SHARED_TRANSACTION, FENCE, RENEWAL, EXPIRY, EARLY_CASE

_TRIGGERS = {
    # A second finisher replaces the first one's record, instead of failing on it.
    FENCE: (
        "INSERT ON idempotency_records FOR EACH ROW WHEN (NEW.state <> 'domain')",
        "DELETE FROM idempotency_records WHERE id = NEW.id",
    ),
    RENEWAL: (
        "UPDATE ON idempotency_reservations FOR EACH ROW WHEN (NEW.owner = OLD.owner)",
        "NEW.expires_at := OLD.expires_at",
    ),
    EXPIRY: (
        "INSERT OR UPDATE ON idempotency_reservations FOR EACH ROW",
        "NEW.expires_at := NEW.expires_at + 5000",
    ),
}


def separate_transaction(url):
    """A transaction that the library cannot see, so the record is not in it."""
    unseen = {"idempotency_ignore": True}
    return sa.create_engine(url, poolclass=sa.NullPool, execution_options=unseen).begin()


def add_trigger(session, sabotaged):
    if sabotaged in _TRIGGERS:
        event, action = _TRIGGERS[sabotaged]
        function = f"RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {action}; RETURN NEW; END $$"
        session.execute(sa.text(f"CREATE FUNCTION harm() {function}"))
        session.execute(sa.text(f"CREATE TRIGGER harm BEFORE {event} EXECUTE FUNCTION harm()"))
