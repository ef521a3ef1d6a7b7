"""Summarises what a transaction wrote, for the operator who has to resolve a case."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultExecutionContext

from ..storage.records import Written

_KEYS_FOR_EACH_TABLE = 20


def merged(*summaries: Written | None) -> Written:
    """Combine summaries into one, which keeps only the first few keys of each table."""
    total: Written = {}
    for summary in filter(None, summaries):
        for table, keys in summary.items():
            total[table] = [*total.get(table, ()), *keys][:_KEYS_FOR_EACH_TABLE]
    return total


def in_database(written: Written, engine: sa.Engine | None) -> Written:
    """Add the engine's database to the name of each table. Its credentials are left out."""
    name = "an unknown database"
    if engine is not None:
        url = engine.url
        name = str(sa.URL.create(engine.name, host=url.host, port=url.port, database=url.database))
    return {f"{table} in {name}": keys for table, keys in (written or {"(query)": []}).items()}


def inserted_keys(context: DefaultExecutionContext) -> list[str]:
    """Return the first primary keys that an insert has made, as far as SQLAlchemy knows them."""
    if not context.isinsert:
        return []
    # Asking for the attribute would compute it, perhaps before the database has supplied it.
    rows: Iterable[Any] | None = vars(context).get("inserted_primary_key_rows")
    if rows is None:
        columns = context.compiled.statement.table.primary_key  # type: ignore[union-attr]
        rows = ([values.get(c.key) for c in columns] for values in context.compiled_parameters)
    first = islice(rows, _KEYS_FOR_EACH_TABLE)
    return [", ".join(map(str, row)) for row in first if row and None not in row]
