# Each target sets up what it needs in .venv. To use an environment that has the dependencies
# already, with no network, name its interpreter: make gpu PYTHON=python3

VENV := .venv
PYTHON ?= $(VENV)/bin/python
EXTENSION := shm_ring/_core.abi3.so
C_FILES := $(sort $(shell find csrc bench -name '*.[ch]'))

ifeq ($(PYTHON),$(VENV)/bin/python)
needs = $(foreach extra,$(1),$(VENV)/.has-$(extra)) $(EXTENSION)
$(EXTENSION): | $(VENV)/.has-demo
OLDEST_GYMNASIUM := build/gymnasium-1.1
test: build/timm
else
needs = linked
endif

.PHONY: demo test lint verify soak bench gpu gpu-rehearsal wheels build linked clean

demo: $(call needs,demo)
	$(PYTHON) -m shm_ring demo

test: $(call needs,test) $(OLDEST_GYMNASIUM)
	$(PYTHON) -m pytest -n auto --dist worksteal
	$(if $(OLDEST_GYMNASIUM),PYTHONPATH=$(CURDIR)/$(OLDEST_GYMNASIUM) $(PYTHON) -m pytest -q -n auto \
		tests/vector/test_vector_oracle.py tests/vector/test_vector_use.py)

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

bench: $(call needs,bench)
	$(PYTHON) -m shm_ring bench

# Installs nothing, and needs only a C compiler, torch, NumPy and pytest. The headline figures come
# first, then the tests, then the other figures. A step that fails or hangs does not stop the next.
gpu gpu-rehearsal: GPU_PYTHON = $(or $(filter-out $(VENV)/bin/python,$(PYTHON)),$(wildcard $(PYTHON)),python3)
gpu gpu-rehearsal: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu gpu-rehearsal: export PYTHONUNBUFFERED := 1
gpu gpu-rehearsal: WITHIN = timeout --signal=INT --kill-after=10
gpu: ON_DEVICE = $(GPU_PYTHON)
# The same steps on the simulator. They show that `make gpu` runs, and their figures mean nothing.
gpu-rehearsal: ON_DEVICE = $(GPU_PYTHON) -m tests.simulator $(GPU_PYTHON)
gpu gpu-rehearsal:
	$(ON_DEVICE) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
	@$(CC) -std=c11 -O3 -shared -fPIC -fvisibility=hidden -fno-plt -DPy_LIMITED_API=0x030B0000 \
		$$($(GPU_PYTHON) -c "import numpy, sysconfig; \
			print('-isystem', numpy.get_include(), '-I', sysconfig.get_path('include'))") \
		$(filter csrc/%.c,$(C_FILES)) -o $(EXTENSION) -lpthread -lrt
	@status=0; \
		$(WITHIN) 110 $(ON_DEVICE) -m bench.gpu --part headline $(GPU_BENCH) || status=1; \
		$(WITHIN) 220 $(GPU_PYTHON) -m pytest -v -m cuda --tb=short $(GPU_TESTS) || status=1; \
		$(WITHIN) 190 $(ON_DEVICE) -m bench.gpu --part rest $(GPU_BENCH) || status=1; \
		exit $$status

# Builds the sdist and wheel from HEAD, and tries each way to install, on each of PYTHONS.
PYTHONS ?= python3
wheels:
	tests/packaging/check.sh --demo $(PYTHONS)

build: $(call needs,demo)

$(VENV)/bin/python:
	python3 -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet -c constraints.txt "setuptools>=77" -e ".[$*]"
	touch $@

# Kept out of .venv: torchvision is built for another torch, and would break transformers there.
build/timm: | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet --no-deps --target $@ timm torchvision

build/gymnasium-1.1: | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet --no-deps --target $@ gymnasium==1.1.0

$(EXTENSION): $(C_FILES) setup.py
	$(PYTHON) setup.py -q build_ext --inplace
	touch $@

linked:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation -e .

clean:
	rm -rf build dist *.egg-info shm_ring/*.so bench/*.so
