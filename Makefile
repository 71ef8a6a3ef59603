PYTHON ?= python3
BIN := .venv/bin
# The oldest supported Python. Its environment gets the lowest versions that pyproject.toml allows.
OLDEST_PYTHON := 3.12
PYTEST := -m pytest -q -n 2 --dist loadfile

.PHONY: lab test lint test-newest test-oldest outputs

lab: .venv/installed
	$(BIN)/gpulab lab

test: lint test-newest test-oldest

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# First in the best mode that this machine has, then as on a laptop without Triton.
test-newest: .venv/installed
	$(BIN)/python $(PYTEST) --nbval tests notebooks
	GPULAB_MODE=reference $(BIN)/python $(PYTEST) --nbval tests/lessons notebooks

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python $(PYTEST) --nbval tests notebooks

outputs: .venv/installed
	$(BIN)/python -c 'from gpulab.lab import course; course.refresh_outputs()'

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python .venv --editable '.[course,test,lint]'
	touch $@

# uv finds that Python, with pyenv's help where there is one, or downloads it.
# numpy stays new, because Triton 3.6's interpreter has a fault that only shows from numpy 2.4.
.venv-oldest/installed: pyproject.toml | .venv/installed
	PYENV_VERSION=$(OLDEST_PYTHON) $(BIN)/uv venv --clear --python $(OLDEST_PYTHON) .venv-oldest
	$(BIN)/uv pip install --python .venv-oldest --resolution lowest-direct \
		--editable '.[course,test]' 'numpy>=2.4.1'
	touch $@
