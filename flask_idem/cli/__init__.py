"""Assembles the ``flask idem`` command group.

A command exits with 0 for success, 1 for an error or "not found", and 2 for wrong usage.
"""

from flask.cli import AppGroup

from . import cases, history, keys, maintenance, overview, work

commands = AppGroup("idem", help="Inspect and maintain idempotency keys.")
for command in (
    overview.routes,
    overview.stats,
    keys.show,
    keys.forget,
    keys.erase,
    keys.show_once,
    keys.erase_once,
    cases.cases,
    cases.resolve,
    cases.tasks,
    history.history,
    history.prune_history,
    work.work,
    maintenance.sweep,
    maintenance.rekey,
):
    commands.add_command(command)
