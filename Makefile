PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: help demo test lint bench docs test-oldest test-finetune test-packages

help: ## List these targets
	@grep -hE '^[a-z-]+:.*##' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

demo: $(VENV)/has-examples ## Train a mixed_float16 classifier with a Jacobian penalty
	$(BIN)/python examples/digits.py

test: $(VENV)/has-test ## Run the tests
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(VENV)/has-lint ## Run ruff on all code and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench ## Measure accuracy, time and memory (ARGS=jacobians for one part)
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/has-docs ## Build the site in site/
	$(BIN)/mkdocs build --strict

test-oldest: ## Run the core tests on TensorFlow 2.19 with Keras 3.10
	$(MAKE) test VENV=.venv-oldest PINS="'tensorflow==2.19.*' 'keras==3.10.*'" ARGS="-m core"

test-finetune: ## Run a few steps of the fine-tuning example (downloads ResNet-18)
	$(MAKE) .venv-finetune/has-finetune VENV=.venv-finetune
	$(MAKE) test VENV=.venv-finetune ARGS="-n 0 -m finetune"

test-packages: $(VENV)/has-test ## Install a wheel, an sdist and the git URL, and run the README
	$(BIN)/python -m pytest -n 2 -m packaging

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$*]' $(PINS)
	@touch $@
