"""Holds all that we change in Flask and SQLAlchemy. Nothing is changed at import.

``flask.py`` wraps the methods of each app that is set up, and ``sqlalchemy.py`` listens to every
engine and session of the process. Four more patches apply only to what a guarded request touches,
so they are applied from below:

- ``commits/pooled.py`` gives a pooled connection and its cursors a class that reports their use.
- ``commits/pin.py`` keeps a session on one connection while its commits are held.
- ``wire/body.py`` replaces the request's stream, so that the body can be read twice.
- ``routing/placement.py`` puts the gate of ``protect()`` in a decorator's closure cell.
"""
