"""Ways to take a guarantee away from outside the library, to show that the checker notices."""

import sqlalchemy as sa

SHARED_TRANSACTION = "shared-transaction"
FENCE = "fence"


def separate_transaction(url):
    """A transaction that the library cannot see, so the record is not in it."""
    return sa.create_engine(url, poolclass=sa.NullPool).begin()


def remove_fence(session):
    """Make a second finisher replace the first one's record instead of failing on it."""
    function = """
        CREATE FUNCTION make_way() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            DELETE FROM idempotency_records WHERE id = NEW.id;
            RETURN NEW;
        END $$
    """
    trigger = """
        CREATE TRIGGER make_way BEFORE INSERT ON idempotency_records
        FOR EACH ROW WHEN (NEW.state <> 'domain') EXECUTE FUNCTION make_way()
    """
    session.execute(sa.text(function))
    session.execute(sa.text(trigger))
