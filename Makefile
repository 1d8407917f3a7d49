PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
INSTALL ?= $(PIP) install
PROCESSES = 2
PARALLEL ?= --numprocesses $(PROCESSES) --dist loadfile --no-loadscope-reorder
READY := $(VENV)/.installed

.PHONY: install demo test test-slow lint format check-install check-image bench gpu-check chaos constraints

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "mixtune needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	sh scripts/install-torch.sh $(BIN)/python
	$(INSTALL) --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: PROCESSES = 3  # The third uses the time in which the others wait.
test: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) -m 'not slow'

test-slow: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Installs the last commit from a wheel, a git URL and a zip, outside the checkout, and trains with each.
check-install: $(READY)
	sh scripts/check-install.sh $(BIN)/python

# The CPU figures of docs/performance.md. With ARGS, only those beside TRL: make bench ARGS="W1 --steps 2"
bench: $(READY)
	$(if $(ARGS),,for name in stack inspect_start feeder two_jobs; do $(BIN)/python -m benchmarks.$$name || exit; done)
	$(BIN)/python -m benchmarks.peer $(ARGS)

# For a new kind of GPU. Needs no `make install`: a Python with our torch and transformers will do.
gpu-check: export PYTHONPATH := .:data:trainers:.gpu-check$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: PYTHON = $(firstword $(wildcard $(BIN)/python) python3)
gpu-check:
	@$(PYTHON) -c 'import sys, importlib.util as u; sys.exit(not u.find_spec("peft"))' \
	  || $(PYTHON) -m pip install --quiet --no-deps --target .gpu-check -c constraints.txt peft accelerate psutil
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# Runs the Dockerfile's Python steps in a clean folder, without Docker, and trains with the result.
check-image: $(READY)
	$(BIN)/python -m tests.deploy.image $(BUILD_ARGS)

chaos: $(READY)
	$(BIN)/python -m benchmarks.chaos

# Pins what is installed now. Run the tests before committing the result.
constraints:
	{ echo '# The versions that are tested. Written by `make constraints`.'; \
	  $(PIP) freeze --exclude-editable | sed 's/+cpu$$//' | grep -v -i -E '^(nvidia-|cuda-|triton|uv=)'; } > constraints.txt
