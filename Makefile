# `make demo` and `make test` set up all that they need, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
JOBS ?= 2
BIN = $(VENV)/bin

LOWEST = .venv-lowest
BOARD = .venv-board

# The tests start hundreds of processes, each of which would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-boards test-gpu test-hosts test-libraries test-lowest lint

demo: $(VENV)/.installed
	$(BIN)/planner run examples/gpt/model.py examples/gpt/cluster.json --steps 40

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder

# First the tests that make emulated cards of their own sizes. Then others, with models, batches and workers on this
# machine's cards, or on two emulated ones.
CARDS = $(shell $(BIN)/python -c "import torch; print(torch.cuda.device_count())")
EMULATED = 8.6:4096,8.9:4096
EMULATOR = $(if $(filter 0,$(CARDS)),$(BIN)/python -m tests.support.emulated_gpu $(EMULATED))
ON_CARDS = tests/libraries/test_jobs.py tests/libraries/test_example.py tests/driver/test_recovery.py \
	tests/driver/test_faults.py tests/frontend/test_generated_loops.py tests/frontend/test_one_gpu.py tests/test_cuda.py \
	tests/frontend/tensors/test_host_backed.py tests/frontend/test_capture_place.py tests/frontend/tensors/test_placeholders.py \
	tests/frontend/test_threads.py tests/frontend/test_interleaving.py tests/frontend/test_pieces.py tests/frontend/test_backward.py
test-gpu: $(VENV)/.installed-libraries
	$(BIN)/pytest --numprocesses $(JOBS) tests/gpu
	PLANNER_TEST_DEVICE=cuda:0 $(EMULATOR) $(BIN)/pytest --numprocesses $(JOBS) $(ON_CARDS)

test-boards: $(VENV)/.installed-dev $(BOARD)/.installed
	PLANNER_TEST_BOARD=$(abspath $(BOARD))/bin/python3 $(BIN)/pytest tests/boards

test-hosts: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses $(JOBS) tests/hosts

test-libraries: $(VENV)/.installed-libraries
	$(BIN)/pytest --numprocesses $(JOBS) tests/libraries

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python -m pytest tests/hosts/test_installed.py::test_the_steps_run_from_a_wheel
	$(LOWEST)/bin/python -m pytest tests/libraries/test_whole_batch.py -k resnet

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

$(VENV)/.installed-libraries: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev,libraries]"
	touch $@

# Makes the target's folder anew, with the packages that follow.
CONDA_ENVIRONMENT = @command -v micromamba >/dev/null \
	|| { echo "$(@D) is made with micromamba. Install it, and put it on PATH." >&2; exit 1; }; \
	rm -rf $(@D) && micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge

# What a Jetson Xavier ships with. The tests have `planner up` install the rest.
$(BOARD)/.installed:
	$(CONDA_ENVIRONMENT) python=3.8 'pytorch=2.1.*=cpu*' pip
	touch $@

# The driver's oldest Python, and the lowest version of each dependency that pyproject.toml admits. torch is PyPI's, with its
# gigabytes of CUDA: conda-forge's small build brings a protobuf that crashes this OR-Tools. timm is tested here, since
# PyPI's torchvision needs that torch.
OLDEST_PYTHON = 3.10
$(LOWEST)/.installed: pyproject.toml
	$(CONDA_ENVIRONMENT) python=$(OLDEST_PYTHON) pip uv
	$(LOWEST)/bin/uv pip compile --quiet --python $(LOWEST)/bin/python --resolution lowest-direct --no-deps \
		pyproject.toml --output-file $(LOWEST)/lowest.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)/bin/python -r $(LOWEST)/lowest.txt build pytest pytest-timeout timm
	touch $@
