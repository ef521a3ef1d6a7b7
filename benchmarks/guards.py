"""The ways to protect a view. Each sets up an app and returns the decorator for its views."""

from functools import partial

from benchmarks.ledger import ENDS, SHAPES, caller, pay_without_commit
from flask_idem import Idempotency, idempotent


def unchanged(view):
    return view


def unprotected(app, db):
    app.config["UNPROTECTED"] = True
    return unchanged


def extension_alone(app, db):
    app.idem = Idempotency(db, scope=caller, app=app)
    return unchanged


def decorator(app, db, **options):
    extension_alone(app, db)
    return idempotent(**options)


def hook_pair(app, db):
    extension_alone(app, db)
    app.idem.protect(app)
    return unchanged


BASELINE = "unprotected"
DEFAULT, ATOMIC, COMMIT = "flask_idem", "flask_idem, atomic=True", "flask_idem, commit=True"
OURS = {
    DEFAULT: decorator,
    ATOMIC: partial(decorator, atomic=True),
    COMMIT: partial(decorator, commit=True),
}


def paying_view(name):
    """The view that does the work of `pay` behind the guard of this name."""
    return pay_without_commit if name == COMMIT else SHAPES[ENDS]


def views_by_case(names):
    """Map (shape, guard's name) to a view. With `commit=True`, no view reads after the commit."""
    return {
        (shape, name): paying_view(name) if shape == ENDS else view
        for shape, view in SHAPES.items()
        for name in names
        if shape == ENDS or name != COMMIT
    }
