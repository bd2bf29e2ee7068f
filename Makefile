PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu-report lint

demo: .venv/installed
	$(BIN)/onav demo

# Where Python may not write bytecode, each of the tests' processes would compile onav again.
# The third worker fills the time in which others wait for Slurm and for timeouts.
test: .venv/installed
	$(BIN)/python -m compileall -q onav tests
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

gpu-report: .venv/installed
	$(BIN)/python -m benchmarks.gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
