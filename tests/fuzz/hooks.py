"""What an app does around its views. Each function installs its hooks on a stage."""

from contextlib import suppress
from decimal import Decimal

import sqlalchemy as sa
from flask import request


def no_hook(stage):
    pass


def commit_after_request(stage):
    stage.bank.app.before_request(lambda: stage.session.get(stage.bank.Payment, -2))
    stage.bank.app.after_request(lambda response: stage.session.commit() or response)


def commit_in_teardown(stage):
    @stage.bank.app.teardown_appcontext
    def commit(error):
        # If this raised, Flask would skip the function that gives the connection back.
        with suppress(sa.exc.SQLAlchemyError):
            return error or stage.session.commit()


def charge_a_fee(stage):
    """Assign a column that the view may assign too. The fee is the hook's, so it may repeat."""

    @stage.bank.app.before_request
    def charge():
        # A nested request would wait for ever for the outer one's lock on the row.
        if request.path != "/inner":
            stage.shared_account().balance += Decimal("0.01")


def charge_a_fee_and_commit(stage):
    charge_a_fee(stage)
    stage.bank.app.after_request(lambda response: stage.session.commit() or response)


HOOKS = [no_hook, commit_after_request, commit_in_teardown]
FEE_HOOKS = [charge_a_fee, charge_a_fee_and_commit]
HOOKS += FEE_HOOKS
