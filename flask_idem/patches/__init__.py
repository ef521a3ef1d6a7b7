"""Holds all that we change in Flask and SQLAlchemy. Nothing is changed at import.

``flask.py`` wraps the methods of each app that is set up, and ``sqlalchemy.py`` listens to every
engine and session of the process. Four more patches apply only to what a guarded request touches,
so they are applied from below:

- ``commits/pooled.py`` gives a pooled connection and its cursors a class that reports their use.
- ``commits/pin.py`` keeps a session on one connection while its commits are held.
- ``wire/body.py`` replaces the request's stream, so that the body can be read twice.
- ``routing/placement.py`` puts the gate of ``protect()`` in a decorator's closure cell.

Where there is no public hook, we wrap methods or use private names. We keep notes in the ``vars``
of requests, sessions and connections. Check these before raising a dependency's version limit:

- Flask: we wrap the app's dispatch and teardown methods and ``add_url_rule``, because no hook is
  sure to run first or last. We read ``error_handler_spec`` and the request context's ``_session``.
- SQLAlchemy's connections: we wrap ``Pool.connect``, ``Engine.raw_connection`` and
  ``create_cursor``, because no event reports a raw cursor or a raw commit. We read the execution
  context to recognise writes.
- SQLAlchemy's sessions: to hold commits, we wrap ``connection``, ``get_bind`` and
  ``dispatch.after_commit``, and read ``_flushing``, which we also set to begin a savepoint with no
  flush. We call ``_is_clean``, and ``on_commit`` uses ``_trans_context_manager``. We wrap
  ``Session.close``, since no event comes before it drops its objects.
- SQLAlchemy's pool: we read ``QueuePool._max_overflow``, to let our own pool grow as far. Ours
  shares the app's pool's ``dispatch``, whose lock guards the dialect's first connection.
- psycopg 3: ``database/libpq.py`` uses ``psycopg.pq``, ``generators``, ``error_from_result``, and
  the connection's ``wait``, ``lock`` and cache of prepared statements.
- pg8000 and PyMySQL: ``database/drivers.py`` reads their sockets and transaction state, and
  ``database/senders.py`` calls the two halves of PyMySQL's ``query``.
- APScheduler: we override ``_process_jobs``, so that jobs follow the monotonic clock.
- flask-smorest: we wrap ``spec.to_dict``, so that the order of set-up does not matter.
"""
