PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
OLDEST := torch==2.11.0 triton==3.6.0 transformers==5.17.0
# One worker to a core: more threads than that only fight.
# The slow tests come in runs, so a worker that has finished takes some from the other.
PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 python -m pytest -q -n 2 --dist worksteal
# Otherwise pip would download PyTorch first, and only then refuse the kit.
CHECK_PYTHON := $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
	"The kit needs Python 3.11 or later, and $(PYTHON) is %d.%d. Run, for example: make lab PYTHON=python3.12" \
	% sys.version_info[:2])'

.PHONY: lab test lint notebooks census gpu test-oldest

lab: .venv/installed
	$(BIN)/kit lab notebooks $(LAB_FLAGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PYTEST)

notebooks: .venv/installed
	$(BIN)/python tools/run_notebooks.py $(or $(NOTEBOOKS),notebooks/*.ipynb)

census: .venv/installed
	$(BIN)/python -m tools.census

# On the machine's own Python, since a rented GPU often has no network to build an environment from.
gpu:
	$(PYTHON) -m tools.gpu $(GPU_FLAGS)

test-oldest: .venv-oldest/installed
	PATH="$(CURDIR)/.venv-oldest/bin:$$PATH" $(PYTEST) -m "not jupyter"

.venv/installed: pyproject.toml
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) -e ".[dev]"
	touch $@

.venv-oldest/installed: pyproject.toml
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet $(OLDEST) -e ".[dev]"
	touch $@
