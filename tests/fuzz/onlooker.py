"""A connection that sees what has been committed."""

from contextlib import closing

import sqlalchemy as sa


class Onlooker:
    """Uses the driver without SQLAlchemy, so that the guard cannot notice it inside a request."""

    def __init__(self, url):
        dialect = sa.create_engine(url).dialect
        arguments, options = dialect.create_connect_args(url)
        self._connection = dialect.connect(*arguments, **options)
        dialect.set_isolation_level(self._connection, "AUTOCOMMIT")

    def run(self, statement):
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def values(self, query):
        return [row[0] for row in self.run(query)]

    def close(self):
        self._connection.close()
