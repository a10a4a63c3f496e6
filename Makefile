PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements/constraints.txt
TOOLS := $(CURDIR)/.tools
PROTOC := $(BIN)/python -m grpc_tools.protoc --proto_path=protos --include_imports $(sort $(shell find protos -name '*.proto'))
DESCRIPTORS := client/tensorhold/formats/protos.binpb

.PHONY: demo serve test lint protos bench clean

demo: $(VENV)/.product
	$(BIN)/python examples/demo.py

serve: $(VENV)/.product
	$(BIN)/tensorhold serve $(ARGS)

test: $(VENV)/.needs-test $(VENV)/.oldest-protobuf
	$(BIN)/python -m pytest --numprocesses=3 --dist=loadfile $(ARGS)

lint: $(VENV)/.needs-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PROTOC) --descriptor_set_out=$(VENV)/protos.binpb
	@cmp -s $(VENV)/protos.binpb $(DESCRIPTORS) || { echo "$(DESCRIPTORS) is stale: run make protos"; exit 1; }

protos: $(VENV)/.needs-lint
	$(PROTOC) --descriptor_set_out=$(DESCRIPTORS)

# The report names any peer that is missing, and how to install it.
bench: export PATH := $(PATH):$(TOOLS)/bin:/usr/sbin
bench: $(VENV)/.needs-bench
	@if ! { command -v minio && command -v redis-server; } >/dev/null && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(TOOLS)" --channel conda-forge minio-server redis-server; fi
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf "$(VENV)" "$(TOOLS)"

$(VENV)/.product: pyproject.toml requirements/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[cluster]'
	@touch $@

$(VENV)/.needs-%: requirements/%.txt $(VENV)/.product
	$(INSTALL) --requirement $<
	@touch $@

# In a folder of its own, which one test puts first on its path.
$(VENV)/.oldest-protobuf: requirements/oldest-protobuf.txt $(VENV)/.product
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/oldest-protobuf --requirement $<
	@touch $@
