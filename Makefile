PYTHON ?= python3
SETUP = setup.cfg pyproject.toml
# Where conda-forge's programs go. If root runs the tests, `nobody` has to be able to read it.
PROGRAMS ?= .programs
# Many tests wait on servers and leases, so even two cores keep four workers busy.
WORKERS = 4
PYTEST = pytest --numprocesses=$(WORKERS) --dist=worksteal
INSTALL = .venv/bin/uv pip install --quiet --python
INSTALL_LOWEST = $(INSTALL) .venv-lowest --resolution lowest-direct
# Paths under tests/. These need no more than the test-core extra.
CORE_TESTS = cli commits config formats jobs lifecycle operations tasks \
	routing/test_guarded_routes.py database/test_drivers.py storage/test_encryption.py storage/test_values.py \
	testing/test_helpers.py testing/test_rollback_fixtures.py wire/test_cookies_and_session.py \
	wire/test_fingerprint.py wire/test_redaction.py wire/test_replay.py
EXTRA_TESTS = contrib/test_smorest.py contrib/test_sqlalchemy_lite.py
SAMPLE = commits/test_driver_commits.py lifecycle/test_callbacks_and_derived_keys.py \
	database/test_drivers.py wire/test_replay.py
MYSQL_SAMPLE = commits or lifecycle or storage or tests/database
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
	.venv-lowest/bin/$(PYTEST) --one-database -k "not ($(LEFT_OUT))" $(CORE_TESTS:%=tests/%) $(ARGS)
	$(INSTALL_LOWEST) -e ".[test-extras]"
	.venv-lowest/bin/pytest --one-database $(EXTRA_TESTS:%=tests/%) $(ARGS)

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
	$(MAKE) test-mysql WORKERS=0 ARGS="--one-database -k 'mysql or $(MYSQL_SAMPLE)'"
	$(MAKE) test-postgresql18 WORKERS=0 ARGS="--one-database $(SAMPLE:%=tests/%)"
	$(MAKE) test-python313 WORKERS=0 ARGS="--one-database -k 'python312$(patsubst %, or %,$(notdir $(SAMPLE)))'"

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
