"""What an app does around its views. Each function installs its hooks on a stage."""

from contextlib import suppress

import sqlalchemy as sa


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


HOOKS = [no_hook, commit_after_request, commit_in_teardown]
