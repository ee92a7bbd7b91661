PYTHON ?= python3
COMPOSE ?= docker compose
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
BIOME := npx --yes @biomejs/biome@2.6.12
PACKAGES := api cli infra projections schemas streams
SOURCES := $(shell find $(PACKAGES) -name __pycache__ -prune -o -type f -print)
# .venv holds a compiled copy. With this, the source runs instead, as it does with no C compiler.
PLAIN := PYTHONPATH=$(CURDIR)/build/plain
FOLD_TESTS := $(patsubst %,tests/test_%.py,bulk_decode bulk_encode causes fold_properties rebuild rules schemas usage)

.PHONY: demo test test-plain test-lowest test-slurm-24.11 lint install bench pins check-deploy

demo: install
	@$(BIN)/resledger demo

test: .venv/dev install build/plain
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder
	$(PLAIN) $(BIN)/pytest -n 2 $(FOLD_TESTS)

test-plain: .venv/dev build/plain
	$(PLAIN) $(BIN)/pytest $(ARGS)

# Needs uv. Every test, on the oldest versions that pyproject.toml allows.
test-lowest:
	uv venv --quiet --clear --seed --python $(PYTHON) build/lowest
	uv pip compile --quiet --resolution lowest-direct --no-deps --no-annotate --no-header \
		--python build/lowest --extra dask --extra kubernetes --extra registry pyproject.toml > build/lowest/pins.txt
	uv pip install --quiet --python build/lowest -c build/lowest/pins.txt '.[dev]'
	build/lowest/bin/pytest -n 3 --dist loadfile $(ARGS)

# Needs root and debootstrap. A program in that folder cannot be started without root.
test-slurm-24.11: .venv/dev install
	tests/with-slurm-24.11 build/trixie $(BIN)/pytest -k 'not unprivileged' \
		tests/test_slurm_live.py tests/test_slurm_bills.py tests/test_slurm_setups.py

lint: .venv/dev build/plain
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	MYPYPATH=build/plain $(BIN)/mypy
	$(BIOME) ci --error-on-warnings

install: .venv/installed

bench: .venv/dev install build/peers
	$(BIN)/python benchmarks/fold.py $(ARGS)

build/peers: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@

# Needs uv.
pins:
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra dev pyproject.toml --output-file constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

build/plain:
	mkdir -p $@/resledger
	ln -s $(PACKAGES:%=../../../%) $@/resledger
	touch $@/resledger/__init__.py

.venv/installed: pyproject.toml setup.py constraints.txt $(SOURCES) | $(BIN)/python
	@echo Installing into .venv. Compiling takes about a minute.
	@$(INSTALL) -c constraints.txt .
	@touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt '.[dev]'
	@touch $@ .venv/installed

# Needs hadolint, Docker's compose plugin, systemd and promtool.
check-deploy:
	hadolint infra/deploy/Dockerfile
	RESLEDGER_TOKEN=example $(COMPOSE) -f infra/deploy/compose.yaml config --quiet
	promtool check rules infra/deploy/alerts.yml
	@units=$$(mktemp -d) && trap 'rm -r $$units' EXIT && \
		for unit in infra/deploy/*.service; do \
			sed 's|/opt/resledger|$(CURDIR)/.venv|' $$unit > $$units/$${unit##*/}; done && \
		systemd-analyze verify $$units/*.service
