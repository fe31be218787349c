PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
INSTALL := $(BIN)/python $(PIP) -c constraints.txt
NEWEST_PYTHON ?= 3.15

# The tests that run on both the oldest and the newest versions, and on the oldest alone.
SLICE := \
	tests/adoption/test_errors.py \
	tests/adoption/test_existing_tasks.py \
	tests/definition/test_annotations.py \
	tests/definition/test_types.py \
	tests/definition/test_values.py \
	tests/kit/test_cancelling.py \
	tests/runtime/test_celery_internals.py \
	tests/store/test_starting.py \
	tests/across/test_remote.py::test_each_service_is_sent_only_what_its_stubs_name[redis] \
	tests/frameworks/test_django.py::test_views_and_atomic_steps[psycopg] \
	tests/frameworks/test_flask.py::test_atomic_steps_commit_their_models_with_the_run[postgresql] \
	tests/processes/test_brokers.py::test_orders_complete_and_unwind[postgresql-redis-prefork]
FLOORS_SLICE := $(SLICE) \
	tests/kit/test_changed_types.py \
	tests/kit/test_handlers.py \
	tests/docs/test_pages.py::test_examples_run_as_printed[existing-projects.md] \
	tests/kit/test_values_on_their_way.py \
	tests/store/test_schema.py \
	tests/store/test_settings.py \
	tests/adoption/test_project.py::test_each_attempt_has_its_own_runs_headers_and_no_others[prefork] \
	tests/adoption/test_project.py::test_sentry_gets_each_bug_as_itself_and_nobody_gets_a_secret \
	tests/frameworks/test_async.py::test_a_shop_on_uvicorn \
	tests/frameworks/test_django.py::test_the_admin_and_the_dashboard[sqlite3] \
	tests/frameworks/test_flask_transactions.py \
	tests/operators/test_commands.py::test_finding_grouping_and_repairing_many[sqlite] \
	tests/processes/test_brokers.py::test_orders_complete_and_unwind[postgresql-rabbitmq-threads] \
	tests/processes/test_brokers.py::test_runs_outlive_a_broken_broker[redis-restart] \
	tests/processes/test_brokers.py::test_a_garbage_collection_does_not_stop_a_worker_from_reading_redis \
	tests/upgrade/test_upgrade.py::test_old_runs_read_as_they_did_and_keep_their_keys

.PHONY: demo test test-quick test-floors test-newest lint docs bench simulate fuzz chaos .env
.DELETE_ON_ERROR:

demo: .venv/installed
	@$(BIN)/python -m workers.demo $(STYLE)

# More workers than cores, since many tests wait for a lease or a timer.
test: lint
	$(BIN)/pytest -n 6 --dist worksteal

test-quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal tests/core tests/definition tests/kit/test_sandbox.py

test-floors: .venv/floors/installed
	.venv/floors/bin/pytest -n 3 --dist worksteal $(patsubst %,'%',$(FLOORS_SLICE))

# Upgraded on each run. Django comes last, since django-celery-beat would hold it back.
test-newest: .venv/python$(NEWEST_PYTHON)/bin/python
	$< $(PIP) --upgrade --upgrade-strategy eager -e '.[test]'
	$< $(PIP) --upgrade --no-warn-conflicts django
	$< -m pytest -n 3 --dist worksteal $(patsubst %,'%',$(SLICE))

bench: .venv/installed-dev .venv/peers/installed
	$(BIN)/python -m benchmarks $(ONLY)

simulate: .venv/installed-dev
	$(BIN)/python -m tests.simulation --mode $(or $(MODE),core) \
		$(if $(SEED),--seed $(SEED)) $(if $(SCHEDULES),--schedules $(SCHEDULES))

fuzz: .venv/installed-dev
	@seed=$(or $(SEED),$$($(BIN)/python -c 'import secrets; print(secrets.randbits(32))')); \
		echo "To replay: make fuzz SEED=$$seed SCALE=$(or $(SCALE),15)"; \
		FUZZ_SEED=$$seed FUZZ_SCALE=$(or $(SCALE),15) $(BIN)/pytest --timeout 0 tests/fuzz

chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos --mode $(or $(MODE),machine) --broker $(or $(BROKER),redis) \
		--passes $(or $(PASSES),5) --seed $(or $(SEED),1)

lint: .venv/installed-dev docs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Into site/. A broken link, or a page that is not in the navigation, fails the build.
docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

# The secrets that docker-compose.yml needs. It only adds those that are missing, since stored runs
# depend on the key.
.env:
	@umask 077; touch $@; test -z "$$(tail -c 1 $@)" || echo >> $@
	@$(PYTHON) -c 'from secrets import token_hex, token_urlsafe; print( \
		f"POSTGRES_PASSWORD={token_hex()}", f"REDIS_PASSWORD={token_hex()}", \
		f"SAGA_SECRET_KEYS={token_urlsafe(32)}=", f"FLOWER_BASIC_AUTH=admin:{token_hex(12)}", \
		f"SAGA_DASHBOARD_TOKEN={token_hex(24)}", f"DJANGO_SECRET_KEY={token_hex()}", sep="\n")' \
		| while read -r line; do grep -q "^$${line%%=*}=" $@ || echo "$$line" >> $@; done

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) -e .
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) -e '.[dev]'
	@touch $@

.venv/floors/installed: pyproject.toml constraints-floors.txt
	$(PYTHON) -m venv --clear .venv/floors
	.venv/floors/bin/python $(PIP) -c constraints-floors.txt -e '.[test]'
	@touch $@

.venv/python%/bin/python:
	micromamba create -qy -p $(CURDIR)/.venv/python$* -c conda-forge python=$* pip

.venv/peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install --quiet --disable-pip-version-check -r $<
	npm install --silent --ignore-scripts --prefix .venv/peers @restatedev/restate-server@1.8.1
	@touch $@
