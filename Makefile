PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := -m pip install --quiet --constraint requirements/constraints.txt
INSTALL := $(BIN)/python $(PIP)
TOOLS := $(CURDIR)/.tools
PROTOC := $(BIN)/python -m grpc_tools.protoc --proto_path=protos --include_imports $(sort $(shell find protos -name '*.proto'))
DESCRIPTORS := client/tensorhold/formats/protos.binpb
CHECKERS := $(abspath $(VENV))/checkers
MINIO := $(abspath $(VENV))/minio
PYTHONS := $(abspath $(VENV))/pythons
# Two more environments, for wheels that the latest Python lacks: Paddle's, and the oldest grpcio's.
PADDLE := $(abspath $(VENV))/paddle
OLDEST := $(abspath $(VENV))/oldest
export PADDLE_PYTHON := $(PADDLE)/bin/python
export OLDEST_PYTHON := $(OLDEST)/bin/python
PYTEST := $(BIN)/python -m tests.parts --numprocesses=3 --dist=loadfile --ignore=tests/test_web.py
# The files that run a second time, with their clients on gRPC.
GRPC_TESTS ?= $(patsubst %,tests/test_%.py,load_options placement ranks watch)

.PHONY: demo serve test test-web test-cluster soak test-gpu test-install test-containers fuzz lint protos bench clean

demo: $(VENV)/.product
	$(BIN)/python examples/demo.py

serve: $(VENV)/.product
	$(BIN)/tensorhold serve $(ARGS)

test: export PATH := $(PATH):$(CHECKERS)/bin
test: $(VENV)/.needs-test $(PADDLE)/.ready $(OLDEST)/.ready $(CHECKERS)
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,$(PYTEST) --transport=grpc $(GRPC_TESTS))

# FUZZ_SECONDS is for each parser. An input that fails is kept in build/fuzz.
fuzz: FUZZ_SECONDS ?= 20
fuzz: $(VENV)/.needs-test
	$(BIN)/python -m tests.fuzzing --seconds $(FUZZ_SECONDS)
	$(BIN)/python -m pytest --long --capture=no --timeout=1800 $(patsubst %,tests/test_%.py,openapi limits crowd links)

# It needs chromium on the PATH.
test-web: $(VENV)/.needs-test
	$(BIN)/python -m pytest tests/test_web.py $(ARGS)

# On two servers behind nginx, with PostgreSQL and MinIO. Tests of the client alone are left out.
test-cluster: export PATH := $(PATH):$(CHECKERS)/bin:$(MINIO)/bin
test-cluster: $(VENV)/.needs-test $(PADDLE)/.ready $(OLDEST)/.ready $(CHECKERS) $(MINIO)
	$(PYTEST) --cluster $(ARGS)

# From a wheel and from a git URL, on Python 3.11, 3.13 and 3.15.
test-install: export PATH := $(PYTHONS)/3.11/bin:$(PYTHONS)/3.13/bin:$(PYTHONS)/3.15/bin:$(PATH)
test-install: $(VENV)/.needs-test $(PYTHONS)/3.11 $(PYTHONS)/3.13 $(PYTHONS)/3.15
	$(BIN)/python -m pytest tests/check_install.py $(ARGS)

# The long form of the tests in docs/faults.md.
KILLS ?= 350
CLUSTER_KILLS ?= 150
soak: export PATH := $(PATH):$(MINIO)/bin
soak: $(VENV)/.needs-test $(MINIO)
	$(BIN)/python -m pytest --timeout=0 --soak=$(KILLS) $(patsubst %,tests/test_%.py,power_loss model kills)
	$(BIN)/python -m pytest --timeout=0 --soak=$(CLUSTER_KILLS) --cluster tests/test_cluster_kills.py
	$(MAKE) fuzz

# With OFFLINE=1 it runs this checkout on the packages that $(PYTHON) has, and fetches nothing.
test-gpu: GPU_PYTHON = $(VENV)$(if $(OFFLINE),-offline)/bin/python
test-gpu: $(if $(OFFLINE),,$(VENV)/.needs-test)
	$(if $(OFFLINE),$(PYTHON) tests/offline.py $(VENV)-offline)
	@$(GPU_PYTHON) -c 'import sys; from tensorhold_server.placement.cuda import find_gpus; sys.exit(find_gpus(None)[1])'
	TEST_ON_GPU=1 $(GPU_PYTHON) -m pytest tests/test_gpu.py tests/test_placement.py tests/test_same_host.py
	$(GPU_PYTHON) -m benchmarks --cases gpu --contenders tensorhold --host-network --rounds 3 $(ARGS)

# As root, with the programs that docs/containers.md names. The containers get a network that leads nowhere.
test-containers: export PATH := $(PATH):$(CHECKERS)/bin:/usr/sbin
test-containers: $(VENV)/.needs-test $(CHECKERS)
	test -d "$(TOOLS)/images/programs" || micromamba create --quiet --yes --prefix "$(TOOLS)/images/programs" \
		--channel conda-forge seaweedfs=4.18 postgresql=17
	$(BIN)/python -m tests.containers.images
	unshare --net --mount $(BIN)/python -m pytest tests/containers/check_*.py $(ARGS)

lint: export PATH := $(PATH):$(CHECKERS)/bin
lint: $(VENV)/.needs-lint $(CHECKERS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	buf lint protos
	$(PROTOC) --descriptor_set_out=$(VENV)/protos.binpb
	@cmp -s $(VENV)/protos.binpb $(DESCRIPTORS) || { echo "$(DESCRIPTORS) is stale: run make protos"; exit 1; }

protos: $(VENV)/.needs-lint
	$(PROTOC) --descriptor_set_out=$(DESCRIPTORS)

# The report names any peer that is missing, and how to install it.
bench: export PATH := $(PATH):$(TOOLS)/bin:/usr/sbin
bench: $(VENV)/.needs-bench $(PADDLE)/.ready
	@if ! { command -v minio && command -v redis-server; } >/dev/null && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(TOOLS)" --channel conda-forge minio-server redis-server; fi
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf "$(VENV)" "$(VENV)-offline" "$(TOOLS)"

$(VENV)/.product: pyproject.toml requirements/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.14")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[cluster]'
	@touch $@

$(VENV)/.needs-%: requirements/%.txt $(VENV)/.product
	$(INSTALL) --requirement $<
	@touch $@

# Without micromamba, buf, grpcurl and docker-compose must be on the PATH.
$(CHECKERS): | $(VENV)/.product
	@if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$@" --channel conda-forge buf=1.66.0 grpcurl=1.9.3 \
			docker-compose=5.5.1; fi

# Only if the PATH has none that runs: pyenv's shims are there even for a version that is not chosen.
$(PYTHONS)/%: | $(VENV)/.product
	-@if ! python$* -c 'import ensurepip' 2>/dev/null && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$@" --channel conda-forge python=$*; fi

# Without micromamba, minio must be on the PATH.
$(MINIO): | $(VENV)/.product
	@if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$@" --channel conda-forge minio-server=2025.01.20.14.49.07; fi

# Each does nothing if its Python cannot be had. The tests then say what they left out.
# torch's CUDA libraries fit any Python, so they are linked and not installed again.
$(PADDLE)/.ready: export PATH := $(PYTHONS)/3.13/bin:$(PATH)
$(PADDLE)/.ready: requirements/paddle.txt $(VENV)/.needs-test | $(PYTHONS)/3.13
	@if python3.13 -c 'import ensurepip' 2>/dev/null; then set -ex; \
		python3.13 -m venv --clear "$(PADDLE)"; \
		find "$(abspath $(VENV))"/lib/*/site-packages -maxdepth 1 -name 'nvidia*' \
			-exec ln -s {} "$(PADDLE)/lib/python3.13/site-packages" ';'; \
		"$(PADDLE_PYTHON)" $(PIP) --editable '.[cluster]' --requirement $<; \
		touch "$@"; fi

$(OLDEST)/.ready: export PATH := $(PYTHONS)/3.11/bin:$(PATH)
$(OLDEST)/.ready: requirements/oldest-protobuf.txt $(VENV)/.product | $(PYTHONS)/3.11
	@if python3.11 -c 'import ensurepip' 2>/dev/null; then set -ex; \
		python3.11 -m venv --clear "$(OLDEST)"; \
		"$(OLDEST_PYTHON)" $(PIP) --editable .; \
		"$(OLDEST_PYTHON)" -m pip install --quiet --no-deps --requirement $<; \
		touch "$@"; fi
