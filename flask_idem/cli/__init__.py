"""``flask idem``. Exit codes: 0 for success, 1 for an error or "no", 2 for wrong usage."""

from flask.cli import AppGroup

from . import cases, history, keys, overview, upkeep, work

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
    upkeep.sweep,
    upkeep.rekey,
):
    commands.add_command(command)
