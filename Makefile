PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Expanded once, so that every line of `demo` means the same folder.
DEMO := runs/$(shell $(PYTHON) -c "import os, time; print(time.strftime('%Y%m%d-%H%M%S-demo-') + os.urandom(3).hex())")

.PHONY: demo test lint format bench install peers

demo: $(VENV)/.installed
	@corpus=tiny_shakespeare; \
	$(BIN)/lit-moe download >/dev/null 2>&1 || { \
		corpus=python_docs; echo "Tiny Shakespeare could not be downloaded, so the demo uses python_docs."; }; \
	$(BIN)/lit-moe fit --config demo --data.corpus $$corpus --run_dir $(DEMO)
	@$(BIN)/lit-moe report $(DEMO) --output $(DEMO)/report.html

# Two workers of one thread each: the tests' tensors are too small to share out.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: peers
	$(BIN)/python -m benchmarks $(ARGS)

install: $(VENV)/.installed

peers: $(VENV)/.peers

$(VENV)/.installed: pyproject.toml constraints.txt
	@echo "Installing into $(VENV) ..."
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -c "import sys; sys.exit(sys.version_info < (3, 15) and \
		'$(VENV) has a Python before 3.15. Delete it, and set PYTHON if python3 is that old.')"
	@$(PIP) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	@touch $@

# labml-nn asks for packages that its transformers do not use, and that would replace torch.
$(VENV)/.peers: $(VENV)/.dev
	$(PIP) labml transformers
	$(PIP) --no-deps labml-nn
	@touch $@
