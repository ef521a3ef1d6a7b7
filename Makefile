PYTHON ?= python3
SETUP = setup.cfg pyproject.toml
# Where conda-forge's programs go. If root runs the tests, `nobody` has to be able to read it.
PROGRAMS ?= .programs
# Many tests wait on servers and leases, so even two cores keep four workers busy.
WORKERS = 4
PYTEST = pytest --numprocesses=$(WORKERS) --dist=worksteal
INSTALL = .venv/bin/uv pip install --quiet --python
INSTALL_LOWEST = $(INSTALL) .venv-lowest --resolution lowest-direct
CORE_TESTS = attempt browser_state cli domain_keys driver_commits drivers encryption entrances \
	escapes fingerprint hidden_writes later_commits observability outcomes policies races recovery \
	replay secrets session setup steps sweep testing operations enclosed
SAMPLE = attempt driver_commits drivers replay
EXTRA_TESTS = lite openapi
# These are slow, but for the last, which needs Flask-SQLAlchemy 3.1 to pick a Core insert's bind.
LEFT_OUT = leaks_neither or memory_does_not_grow or a_deadlock_never or kills_its_workers \
	or sigterm_finishes or another_bind_is_an_escape
# It is built from source, against a client library. With none installed, its tests are skipped.
MYSQLCLIENT := $(shell for library in libmariadb mysqlclient; do \
	pkg-config --exists $$library 2>/dev/null && echo mysqlclient && break; done)
TESTABLE = .venv/.test $(MYSQLCLIENT:%=.venv/.%)
MYSQL = $(PROGRAMS)/mysql-server/bin
POSTGRESQL18 = $(PROGRAMS)/postgresql-18/bin
PYTHON313 = $(PROGRAMS)/python-3.13/bin
MYSQL_IF_NAMED = $(if $(findstring mysql,$(ARGS)),$(MYSQL))
# Puts the folder of programs that a target depends on ahead of the system's.
WITH_PROGRAMS = PATH="$(if $|,$(abspath $|):)$$PATH"

.PHONY: demo install test test-thorough test-lowest test-mysql test-postgresql18 test-python313 \
	test-samples lint bench soak soak-orders

demo: .venv/.example
	.venv/bin/python -m example_app

install: $(TESTABLE) .venv/.lint

test: $(TESTABLE)
	.venv/bin/$(PYTEST) $(ARGS)

test-thorough:
	$(MAKE) test ARGS="-m thorough $(ARGS)"

# First at the floors of the library and its drivers, and then with the extras that raise them.
test-lowest: .venv/.test
	.venv/bin/uv venv --quiet --clear --python .venv/bin/python .venv-lowest
	$(INSTALL_LOWEST) -e ".[test-core$(MYSQLCLIENT:%=,%)]"
	.venv-lowest/bin/python -m tests.support.floors postgresql psycopg2 pg8000 mysql $(MYSQLCLIENT) otel
	.venv-lowest/bin/$(PYTEST) --one-database -k "not ($(LEFT_OUT))" \
		tests/formats tests/commits tests/operations tests/tasks $(CORE_TESTS:%=tests/library/test_%.py) $(ARGS)
	$(INSTALL_LOWEST) -e ".[test-extras]"
	.venv-lowest/bin/pytest --one-database $(EXTRA_TESTS:%=tests/library/test_%.py) $(ARGS)

test-mysql: $(TESTABLE) | $(MYSQL)
	$(WITH_PROGRAMS) .venv/bin/$(PYTEST) --server mysql $(ARGS)

test-postgresql18: $(TESTABLE) | $(POSTGRESQL18)
	$(WITH_PROGRAMS) .venv/bin/$(PYTEST) --server postgresql $(ARGS)

test-python313: | .venv/bin/uv $(PYTHON313)
	.venv/bin/uv venv --quiet --allow-existing --python $(PYTHON313)/python .venv-3.13
	$(INSTALL) .venv-3.13 -e ".[test$(MYSQLCLIENT:%=,%)]"
	.venv-3.13/bin/$(PYTEST) $(ARGS)

# A part of each of those three, with every test that can run nowhere else. -k matches markers too.
test-samples: $(TESTABLE)
	$(MAKE) test-mysql WORKERS=0 ARGS="--one-database -k 'mysql or library'"
	$(MAKE) test-postgresql18 WORKERS=0 ARGS="--one-database $(SAMPLE:%=tests/library/test_%.py)"
	$(MAKE) test-python313 WORKERS=0 ARGS="--one-database -k 'python312$(SAMPLE:%= or test_%.py)'"

lint: .venv/.test .venv/.lint
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

bench: .venv/.bench
	.venv/bin/python -m benchmarks $(ARGS)

soak: .venv/.test | $(MYSQL_IF_NAMED)
	$(WITH_PROGRAMS) .venv/bin/python -m tests.soak $(ARGS)

soak-orders: .venv/.test | $(MYSQL_IF_NAMED)
	$(WITH_PROGRAMS) .venv/bin/python -m tests.soak.orders $(ARGS)

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check uv

# A stamp for each extra that has been installed.
.venv/.%: $(SETUP) | .venv/bin/uv
	$(INSTALL) .venv -e ".[$*]"
	touch $@

$(MYSQL): PACKAGE = mysql-server
$(POSTGRESQL18): PACKAGE = postgresql=18
$(PYTHON313): PACKAGE = python=3.13
$(MYSQL) $(POSTGRESQL18) $(PYTHON313):
	micromamba create --quiet --yes --channel conda-forge --prefix $(abspath $(@D)) $(PACKAGE)
