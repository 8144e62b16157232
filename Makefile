# Each target sets up what it needs in .venv. Only Python 3.11 or newer and make are required.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench

demo: .venv/has-batch
	$(BIN)/python examples/search_docstrings.py demo-output

test: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -n 2

bench: .venv/has-bench
	@# Without its dependencies, OpenVINO comes without its telemetry package.
	$(BIN)/pip install --quiet --no-deps openvino
	$(BIN)/python -m benchmarks.cpu

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
