PYTHON ?= python3
BIN := .venv/bin
TRIAL := build/wheel
FROM_WHEEL := PYTHONPATH='$(abspath $(TRIAL)/site)'

.PHONY: demo test lint wheel gpu lowest

demo: .venv/.installed
	$(BIN)/pgcidl demo

# Without cached bytecode, each process that a test starts would compile PyTorch again.
test: .venv/.installed-dev
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# Build the wheel, and run the demo from it. Its copy comes first on the path, and .venv lends only
# the dependencies, so a file that the wheel lacks is missed here as it would be by a user.
wheel: .venv/.installed
	rm -rf $(TRIAL)
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir $(TRIAL) .
	$(BIN)/pip install --quiet --no-deps --target $(TRIAL)/site $(TRIAL)/pgcidl-*.whl
	$(FROM_WHEEL) $(BIN)/python -c 'import os, pgcidl; assert pgcidl.__file__.startswith(os.environ["PYTHONPATH"]), pgcidl.__file__'
	cd $(TRIAL) && $(FROM_WHEEL) site/bin/pgcidl demo
	test -s $(TRIAL)/pgcidl-demo/run/report.html

# The lowest versions that pyproject.toml allows, in an environment of their own.
lowest: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --python .venv-lowest --resolution lowest-direct --editable '.[dev]'
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest -n 2 --dist worksteal

gpu: .venv/.installed-dev
	$(BIN)/python benchmarks/gpu.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/.installed
