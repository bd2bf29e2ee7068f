PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test docs gpu-report lint

demo: .venv/installed
	$(BIN)/onav demo

# Where Python may not write bytecode, each of the tests' processes would compile onav again.
# The third worker fills the time in which others wait for Slurm and for timeouts.
test: .venv/installed
	$(BIN)/python -m compileall -q onav tests
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

# The build starts afresh, since Sphinx checks only the pages that it writes.
# A broken link or anchor is a warning, and any warning fails the build.
docs: .venv/installed
	rm -rf build/manual build/doctrees
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site --doctree-dir build/doctrees . build/manual
	@echo "Open build/manual/index.html in a browser."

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
