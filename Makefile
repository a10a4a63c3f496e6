PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements/constraints.txt
TOOLS := $(CURDIR)/.tools

.PHONY: demo serve test lint bench clean

demo: $(VENV)/.product
	$(BIN)/python examples/demo.py

serve: $(VENV)/.product
	$(BIN)/tensorhold serve $(ARGS)

test: $(VENV)/.needs-test
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.needs-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The report names any peer that is missing, and how to install it.
bench: export PATH := $(PATH):$(TOOLS)/bin:/usr/sbin
bench: $(VENV)/.needs-bench
	@if ! command -v minio >/dev/null && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(TOOLS)" --channel conda-forge minio-server; fi
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf "$(VENV)" "$(TOOLS)"

$(VENV)/.product: pyproject.toml requirements/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[server]'
	@touch $@

$(VENV)/.needs-%: requirements/%.txt $(VENV)/.product
	$(INSTALL) --requirement $<
	@touch $@
