# Each target sets up what it needs in .venv. Only Python 3.11 or newer and make are required.
PYTHON ?= python3
BIN := .venv/bin
MODEL := hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx

.PHONY: demo test bench

demo: .venv/has-batch
	$(BIN)/python examples/collect_docstrings.py demo-output/docstrings.csv
	$(BIN)/dataflow-rt batch $(MODEL) demo-output/docstrings.csv demo-output/embeddings \
		--text text --pool mean --normalize --max-length 256 --keep name --keep text --overwrite
	$(BIN)/python examples/search_embeddings.py $(MODEL) demo-output/embeddings \
		"get rid of a folder and everything in it" "is this a leap year?" "pick something by chance"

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
