"""Runs one of the manual's longer examples on top of the README's app."""

import re

from sqlalchemy import text

from tests.support.servers import PROJECT


def first_block(page, heading):
    section = (PROJECT / page).read_text().split(f"# {heading}\n")[1]
    return re.search(r"^```python.*?\n(.*?)^```", section, re.M | re.S)[1]


class Recipe:
    def __init__(self, source, **names):
        self.source, self.names = source, {"__name__": "bank", **names}
        exec(source, self.names)
        self.app, self.db = self.names["app"], self.names["db"]
        with self.app.app_context():
            self.db.create_all()

    def post(self, path, body, key="first", caller="demo"):
        headers = {"X-API-Key": caller, "Idempotency-Key": key}
        return self.app.test_client().post(path, json=body, headers=headers)

    def sql(self, statement):
        with self.app.app_context(), self.db.engine.begin() as connection:
            result = connection.execute(text(statement))
            return result.scalars().all() if result.returns_rows else None

    def amounts(self):
        return self.sql("SELECT amount FROM payment ORDER BY id")

    def close(self):
        self.names["idem"].close(self.app)
        with self.app.app_context():
            self.db.engine.dispose()
