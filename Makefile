.PHONY: demo test test-slow test-newest test-clients test-series test-gpu gpu-check test-upstream test-upstream-quick quality \
	style soak benchmark benchmark-memory benchmark-loss wheel series patches-open patches-save rebase tree clean

PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
REQUIREMENTS := requirements-dev.txt
TESTS :=
MARKS := not slow
BIN := $(abspath $(VENV))/bin
FORK := PYTHONPATH=utils $(BIN)/python -m fork
NEWEST = VENV=.venv-newest REQUIREMENTS=requirements-newest.txt TORCH=$(shell sed -n 's/^torch==//p' requirements-newest.txt)
OUR_CODE := setup.py src utils tests examples benchmarks

export PATH := $(BIN):$(PATH)
# As typed: make would otherwise expand a `$` in them.
override TEXT := $(value TEXT)
override BASE := $(value BASE)
export TEXT BASE

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/.installed: $(VENV)/.created base.toml
	$(BIN)/pip install torch==$(TORCH)
	$(BIN)/pip install --editable '.[kernels]'
	touch $@

$(VENV)/.dev: $(VENV)/.installed $(REQUIREMENTS) requirements-tests.txt
	$(BIN)/pip install --requirement $(REQUIREMENTS)
	touch $@

$(VENV)/.clients: $(VENV)/.dev requirements-clients.txt
	$(BIN)/pip install --requirement requirements-dev.txt --requirement requirements-clients.txt
	touch $@

$(VENV)/.benchmarks: $(VENV)/.dev requirements-benchmarks.txt
	$(BIN)/pip install --requirement requirements-dev.txt --requirement requirements-benchmarks.txt
	touch $@

# The editable install reads build/tree, which must follow changed patches and new files.
tree: $(VENV)/.installed
	@$(FORK) tree

# Checked first, since the launcher would bury the error under its own.
demo: tree
	@$(if $(TEXT),$(BIN)/python examples/demo.py --check --text="$$TEXT")
	$(BIN)/accelerate launch --config_file examples/demo.yaml examples/demo.py $(if $(TEXT),--text="$$TEXT") $(ARGS)

test: tree $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m '$(MARKS)' $(TESTS) $(ARGS)

test-slow:
	$(MAKE) test MARKS=slow

# The library's tests on the newest torch, which is a CUDA build of several GB.
test-newest:
	$(MAKE) test MARKS= TESTS=tests/comm_hooks $(NEWEST)

test-clients: tree $(VENV)/.clients
	$(BIN)/pytest tests/clients/check.py $(ARGS)

test-series: $(VENV)/.dev
	$(FORK) test-series $(ARGS)

test-gpu: tree $(VENV)/.dev
	$(BIN)/pytest --require-gpus $(ARGS)
	$(BIN)/accelerate comm-bench --multi_gpu --num_processes 2

gpu-check: $(VENV)/.created
	@$(FORK) gpu-check

test-upstream: tree $(VENV)/.dev
	PYTHONPATH=utils $(BIN)/python -m fork.upstream_tests

test-upstream-quick: tree $(VENV)/.dev
	PYTHONPATH=utils $(BIN)/python -m fork.upstream_tests --quick

quality: tree $(VENV)/.dev
	$(BIN)/ruff check $(OUR_CODE)
	$(BIN)/ruff format --check $(OUR_CODE)
	$(BIN)/python utils/reference.py --check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy $$(cd src && find accelerate -name '*.py' | sed 's|^|build/tree/|') utils benchmarks examples

style: tree $(VENV)/.dev
	$(BIN)/python utils/reference.py
	$(BIN)/ruff format $(OUR_CODE)
	$(BIN)/ruff check --fix $(OUR_CODE)

soak: tree $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 tests/comm_hooks/soak.py $(ARGS)

# HSDP's ranks run on the newest torch, and the section `triton` also compiles with its Triton.
benchmark benchmark-memory benchmark-loss: tree $(VENV)/.benchmarks
	$(if $(filter triton hsdp%,$(or $(ARGS),triton)),$(MAKE) .venv-newest/.dev $(NEWEST))
	PYTHONPATH=utils $(BIN)/python benchmarks/run.py --suite $@ $(ARGS)

wheel: $(VENV)/.created
	$(BIN)/pip wheel --no-deps --wheel-dir dist .

series: $(VENV)/.dev
	@$(FORK) series

patches-open: $(VENV)/.created
	@$(FORK) open

patches-save: $(VENV)/.created
	@$(FORK) save

rebase: $(VENV)/.created
	@$(FORK) rebase --onto="$$BASE"

# Leaves build/patches, which may hold unsaved commits.
clean:
	rm -rf dist $(VENV) .venv-newest $(filter-out build/patches,$(wildcard build/*))
