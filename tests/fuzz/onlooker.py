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


class Listener(Onlooker):
    """Sees the marks that PostgreSQL keeps in no table of the app's."""

    def __init__(self, url):
        super().__init__(url.set(drivername="postgresql+psycopg"))
        self._heard = []
        self._connection.add_notify_handler(lambda notice: self._heard.append(notice.payload))
        self.run("LISTEN marks")

    def marks(self):
        large_objects = self.values("SELECT data FROM pg_largeobject")
        return [*map(int, large_objects + self._heard)]

    def reset(self):
        self.run("SELECT lo_unlink(oid) FROM pg_largeobject_metadata")
        self._heard.clear()
