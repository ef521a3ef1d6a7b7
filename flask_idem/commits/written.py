"""A short account of what a transaction wrote, for the operator who has to settle a case."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from sqlalchemy.engine.default import DefaultExecutionContext

from ..storage.records import Written

_KEYS_FOR_EACH_TABLE = 20


def merged(*accounts: Written | None) -> Written:
    total: Written = {}
    for account in filter(None, accounts):
        for table, keys in account.items():
            total[table] = [*total.get(table, ()), *keys][:_KEYS_FOR_EACH_TABLE]
    return total


def inserted_keys(context: DefaultExecutionContext) -> list[str]:
    if not context.isinsert:
        return []
    # Asking for the attribute would compute it, perhaps before the database has supplied it.
    rows: Iterable[Any] | None = vars(context).get("inserted_primary_key_rows")
    if rows is None:
        columns = context.compiled.statement.table.primary_key  # type: ignore[union-attr]
        rows = ([values.get(c.key) for c in columns] for values in context.compiled_parameters)
    return [
        ", ".join(map(str, row))
        for row in islice(rows, _KEYS_FOR_EACH_TABLE)
        if row and None not in row
    ]
