PYTHON ?= python3
COMPOSE ?= docker compose
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# A folder's time changes when it gains or loses a file, and then the strict editable install,
# which links each file, must be made again.
PACKAGES := api api/page cli infra projections schemas schemas/avsc streams streams/sources \
	streams/sources/slurm

.PHONY: demo test lint install bench pins check-deploy

demo: install
	@$(BIN)/resledger demo

test: .venv/dev install
	$(BIN)/pytest -n 3 --dist loadfile

lint: .venv/dev install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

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

.venv/installed: pyproject.toml constraints.txt $(PACKAGES) | $(BIN)/python
	$(INSTALL) -c constraints.txt -e . --config-settings editable_mode=strict
	@touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e '.[dev]' --config-settings editable_mode=strict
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
