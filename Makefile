# Each target sets up what it needs in .venv, from the versions in constraints.txt.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The pinned setuptools and cffi compile the C code, not the newest ones in a throwaway environment.
INSTALL_HERE := $(INSTALL) --no-build-isolation --editable
# Where a Linux machine with no GPU gets torch's CPU build. Set it to nothing for PyPI's CUDA build.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
JS := .ci/javascript
BROWSER := zmoe_lab/views/drawing/browser
PACKAGING := pyproject.toml constraints.txt
# The tests of a file share fixtures, so they stay together. Each worker starts ranks, so a few fill any laptop.
PYTEST := $(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile

.PHONY: lab test test-slow test-gpu lint bench pins

lab: $(VENV)/.has-package  ## Open JupyterLab on the first lesson
	$(BIN)/zmoe-lab lab $(ARGS)

test: $(VENV)/.has-test  ## The default suite
	$(PYTEST) $(ARGS)

test-slow: $(VENV)/.has-test  ## The rest. It needs the system tools that .ci/run installs
	$(PYTEST) -m "browser or notebook or peer or install or exhaustive" $(ARGS)

test-gpu:  ## The `cuda` tests on a real GPU. It installs nothing, and uses the torch that $(PYTHON) has
	$(PYTHON) -m tests.hardware.run $(ARGS)

lint: $(VENV)/.has-lint $(JS)/node_modules/.package-lock.json  ## It needs npm
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(JS)/node_modules/.bin/eslint --config $(JS)/eslint.config.mjs $(BROWSER)
	$(JS)/node_modules/.bin/prettier --print-width 110 --check $(BROWSER) zmoe_lab/course/course.css

bench: $(VENV)/.has-test
	$(BIN)/python -m tests.benchmarks $(ARGS)

pins:  ## Pin what is installed in .venv now
	{ head -n 1 constraints.txt; \
	  $(BIN)/python -m pip freeze --all --exclude-editable --exclude pip | sed 's/+.*//'; } > $(VENV)/pins
	mv $(VENV)/pins constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "zmoe_lab needs Python 3.11 or newer. Name one: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.has-package: $(PACKAGING) setup.py $(wildcard csrc/*.* csrc/guard/*.*) | $(BIN)/python
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	-@$(BIN)/python cpu_torch.py "$(TORCH_INDEX)" --constraint constraints.txt
	$(INSTALL) setuptools cffi
	$(INSTALL_HERE) .
	touch $@

$(JS)/node_modules/.package-lock.json: $(JS)/package-lock.json
	npm ci --prefix $(JS) --no-audit --no-fund

$(VENV)/.has-test: $(VENV)/.has-package
	$(INSTALL_HERE) ".[test]"
	touch $@

$(VENV)/.has-lint: $(VENV)/.has-test
	$(INSTALL_HERE) ".[lint]"
	touch $@
