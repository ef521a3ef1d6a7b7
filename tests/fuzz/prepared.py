"""Settles the two-phase transactions that a killed process has left prepared."""

from contextlib import suppress

from tests.support.processes import wait_until


def find_prepared(stage):
    """Return the names of the transactions that are prepared."""
    match stage.bank.engine.name:
        case "postgresql":
            query = "SELECT gid FROM pg_prepared_xacts WHERE database = current_database()"
            return stage.onlooker.values(query)
        case "mysql":
            return [name.decode() for *_, name in stage.onlooker.run("XA RECOVER")]
    return []


def commit_prepared(stage):
    """Commit them, as a transaction manager may. That is the choice that could double a write."""
    engine = stage.bank.engine
    command = "XA COMMIT" if engine.name == "mysql" else "COMMIT PREPARED"

    def are_all_committed():
        for name in find_prepared(stage):
            # MySQL refuses this until it has noticed that the connection is gone.
            with suppress(engine.dialect.loaded_dbapi.Error):
                stage.onlooker.run(f"{command} '{name}'")
        return not find_prepared(stage)

    wait_until(are_all_committed)
