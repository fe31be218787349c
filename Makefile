PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint bench simulate chaos
.DELETE_ON_ERROR:

demo: .venv/installed
	@$(BIN)/python -m workers.demo $(STYLE)

test: lint
	$(BIN)/pytest -n 4 --dist worksteal

bench: .venv/installed-dev .venv/peers/installed
	$(BIN)/python -m benchmarks $(ONLY)

simulate: .venv/installed-dev
	$(BIN)/python -m tests.simulation $(if $(SEED),--seed $(SEED),--schedules $(or $(SCHEDULES),1000000))

chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos --orders $(or $(ORDERS),10000) --broker $(or $(BROKER),redis)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The secrets that docker-compose.yml needs. Never rewritten: stored runs depend on the key.
.env:
	@umask 077; $(PYTHON) -c 'from secrets import token_hex, token_urlsafe; print( \
		f"POSTGRES_PASSWORD={token_hex()}", f"REDIS_PASSWORD={token_hex()}", \
		f"SAGA_SECRET_KEYS={token_urlsafe(32)}=", f"FLOWER_BASIC_AUTH=admin:{token_hex(12)}", \
		sep="\n")' > $@

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) -e .
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) -e '.[dev]'
	@touch $@

.venv/peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install --quiet --disable-pip-version-check -r $<
	npm install --silent --ignore-scripts --prefix .venv/peers @restatedev/restate-server@1.8.1
	@touch $@
