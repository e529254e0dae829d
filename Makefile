PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: run test test-peers lint notebooks

run: $(READY)
	$(BIN)/streamlit run app.py

# Each test process keeps to one thread, so that they do not fight over the cores.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# The tests that need torchao or MLX, which `make test` skips.
test-peers: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/peers -r requirements-peers.txt
	OMP_NUM_THREADS=1 PYTHONPATH=.venv/peers $(BIN)/pytest tests/weights tests/models -k "torchao or mlx"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(READY)
	$(BIN)/jupyter notebook --ip 127.0.0.1 notebooks

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
