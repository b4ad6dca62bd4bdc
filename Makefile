# Each target sets up what it needs in .venv. To use an environment that has the dependencies
# already, with no network, name its interpreter: make gpu PYTHON=python3

VENV := .venv
PYTHON ?= $(VENV)/bin/python
EXTENSION := shm_ring/_core.abi3.so
C_FILES := $(sort $(shell find csrc bench -name '*.[ch]'))

# The tests start thousands of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

ifeq ($(PYTHON),$(VENV)/bin/python)
needs = $(foreach extra,$(1),$(VENV)/.has-$(extra)) $(EXTENSION)
$(EXTENSION): | $(VENV)/.has-demo
OLDEST_GYMNASIUM := build/gymnasium-1.1
test test-slow test-models: build/timm
else
needs = linked
endif

.PHONY: demo quick test test-slow test-models test-conda test-oldest-numpy test-gvisor test-on
.PHONY: lint verify soak bench gpu gpu-rehearsal wheels build linked clean

demo: $(call needs,demo)
	$(PYTHON) -m shm_ring demo

# A short part of the suite, with something of each interface, and the README's examples.
SHORT := -q @tests/short.txt

quick: $(call needs,test)
	$(PYTHON) -m pytest -n auto --dist worksteal $(SHORT)

test: $(call needs,test)
	$(PYTHON) -m pytest -n auto --dist worksteal -m "not slow and not models"

# Whole programs and long sweeps, and then the vector environments on the oldest Gymnasium.
test-slow: $(call needs,test) $(OLDEST_GYMNASIUM)
	$(PYTHON) -m pytest -n auto --dist worksteal -m slow
	$(if $(OLDEST_GYMNASIUM),PYTHONPATH=$(CURDIR)/$(OLDEST_GYMNASIUM) $(PYTHON) -m pytest -q -n auto \
		tests/vector/test_vector_oracle.py tests/vector/test_vector_use.py)

# JAX, DETR, Whisper, T5 and a pipeline. The first run downloads about 1 GB.
test-models: $(call needs,test-models)
	$(PYTHON) -m pytest -m models tests/models

# The short part again, in the other places where users run it. Two targets need micromamba.
ENVS ?= build/envs
NEW_ENV := micromamba create --quiet --yes --channel conda-forge --override-channels --prefix
OLDEST_NUMPY := $(shell sed -n 's/^dependencies.*"numpy>=\([0-9.]*\)".*/\1/p' pyproject.toml)
RUNSC ?= build/runsc

# torch often lags behind the newest Python, so this goes without it.
test-conda: | $(ENVS)/newest
	tests/packaging/in_environment.sh $(ENVS)/newest \
		"-e .[vector] hypothesis psutil pytest pytest-timeout pytest-xdist" -n auto $(SHORT)

test-oldest-numpy: $(call needs,test) build/numpy-$(OLDEST_NUMPY)
	PYTHONPATH=$(CURDIR)/build/numpy-$(OLDEST_NUMPY) $(PYTHON) -m pytest -n auto $(SHORT)

# runsc writes to a file from its start, so its output goes through a pipe.
test-gvisor: SHELL := bash
test-gvisor: $(call needs,test) $(filter build/runsc,$(RUNSC))
	set -o pipefail; $(RUNSC) $(if $(filter 0,$(shell id -u)),,--rootless) --network=none do \
		env PATH="$$PATH" $(PYTHON) -m pytest -n auto $(SHORT) 2>&1 | cat

# The whole suite, or TESTS, on conda-forge's builds of one Python and of torch for the CPU.
PYTHON_VERSION ?= 3.12
TORCH ?= $(shell sed -n 's/^torch==//p' constraints.txt)
TEST_ENV := $(ENVS)/python$(PYTHON_VERSION)-torch$(TORCH)
test-on: | $(TEST_ENV)
	tests/packaging/in_environment.sh $(TEST_ENV) "-e .[test] torch==$(TORCH)" \
		$(or $(TESTS),-n auto --dist worksteal)

lint: $(call needs,test lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(PYTHON))clang-format --dry-run -Werror $(C_FILES) $(wildcard tests/*/*.[ch] examples/*.c)
	CFLAGS="-Werror -Wshadow" $(PYTHON) setup.py -q build_ext --force -t build/lint -b build/lint

# The heavy checks. They need spin, gcc-aarch64-linux-gnu and qemu-user.
verify: $(call needs,test)
	$(MAKE) -C tests/verify PYTHON=$(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(PYTHON))

soak: $(call needs,test)
	$(PYTHON) tests/soak.py
	$(PYTHON) tests/soak_sharing.py

bench: $(call needs,bench)
	$(PYTHON) -m shm_ring bench

# Installs nothing, and needs only a C compiler, torch, NumPy, cloudpickle and pytest. The headline
# figures come first, then the tests, then the other figures. A step that fails or hangs does not
# stop the next.
gpu gpu-rehearsal: GPU_PYTHON = $(or $(filter-out $(VENV)/bin/python,$(PYTHON)),$(wildcard $(PYTHON)),python3)
gpu gpu-rehearsal: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu gpu-rehearsal: export PYTHONUNBUFFERED := 1
gpu gpu-rehearsal: WITHIN = timeout --signal=INT --kill-after=10
gpu: ON_DEVICE = $(GPU_PYTHON)
# The same steps on the simulator. They show that `make gpu` runs, and their figures mean nothing.
gpu-rehearsal: ON_DEVICE = $(GPU_PYTHON) -m tests.simulator $(GPU_PYTHON)
gpu-rehearsal: SMALLER = --actors 3 --rows 2 --repeats 1
gpu gpu-rehearsal:
	@$(GPU_PYTHON) -c "import cloudpickle, numpy, pytest, torch" || \
		{ echo "make gpu needs: $(GPU_PYTHON) -m pip install cloudpickle numpy pytest torch"; exit 1; }
	$(ON_DEVICE) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
	@$(CC) -std=c11 -O3 -shared -fPIC -fvisibility=hidden -fno-plt -DPy_LIMITED_API=0x030B0000 \
		$$($(GPU_PYTHON) -c "import numpy, sysconfig; \
			print('-isystem', numpy.get_include(), '-I', sysconfig.get_path('include'))") \
		$(filter csrc/%.c,$(C_FILES)) -o $(EXTENSION) -lpthread -lrt
	@touch -d 2000-01-01 $(EXTENSION)  # so that the other targets build their own again
	@status=0; end=$$(($$(date +%s) + 510)); \
		$(WITHIN) 110 $(ON_DEVICE) -m bench.gpu --part headline $(GPU_BENCH) || status=1; \
		$(WITHIN) 220 $(GPU_PYTHON) -m pytest -v -m cuda --tb=short $(GPU_TESTS) || status=1; \
		$(WITHIN) $$((end - $$(date +%s))) \
			$(ON_DEVICE) -m bench.gpu --part rest $(SMALLER) $(GPU_BENCH) || status=1; \
		exit $$status

# Builds the sdist and wheel from HEAD, and tries each way to install, on each of PYTHONS.
PYTHONS ?= python3
wheels:
	tests/packaging/check.sh --demo $(PYTHONS)

build: $(call needs,demo)

$(VENV)/bin/python:
	python3 -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(VENV)/bin/python
	@echo "Installing shm-ring[$*] into $(VENV). Only the first run does this."
	$(PYTHON) -m pip install -c constraints.txt "setuptools>=77" -e ".[$*]"
	touch $@

# Kept out of .venv: torchvision is built for another torch, and would break transformers there.
build/timm: | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet --no-deps --target $@ timm torchvision

build/gymnasium-1.1: | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet --no-deps --target $@ gymnasium==1.1.0

build/numpy-%: | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet --no-deps --only-binary :all: --target $@ numpy==$*

build/runsc:
	.ci/get-runsc $@

$(ENVS)/newest:
	$(NEW_ENV) $(abspath $@) python pip

$(TEST_ENV):
	$(NEW_ENV) $(abspath $@) python=$(PYTHON_VERSION) pytorch-cpu=$(TORCH) pip
	chmod +x $@/bin/torch_shm_manager  # the package of 2.14.1 lacks that bit

$(EXTENSION): $(C_FILES) setup.py
	@echo "Compiling the C extension."
	$(PYTHON) setup.py -q build_ext --inplace
	touch $@

linked:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation -e .

clean:
	rm -rf build dist *.egg-info shm_ring/*.so bench/*.so
