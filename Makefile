# Each target sets up what it needs in .venv. To use an environment that has the dependencies
# already, with no network, name its interpreter: make gpu PYTHON=python3

VENV := .venv
PYTHON ?= $(VENV)/bin/python
EXTENSION := shm_ring/_core.abi3.so
C_FILES := $(wildcard csrc/*.[ch] csrc/*/*.[ch] bench/*.c)

ifeq ($(PYTHON),$(VENV)/bin/python)
needs = $(foreach extra,$(1),$(VENV)/.has-$(extra)) $(EXTENSION)
$(EXTENSION): | $(VENV)/.has-demo
OLDEST_GYMNASIUM := build/gymnasium-1.1
test: build/timm
else
needs = linked
endif

.PHONY: demo test lint verify soak bench gpu wheels build linked clean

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

# Installs nothing, and needs only a C compiler, torch, NumPy and pytest.
gpu: GPU_PYTHON = $(or $(filter-out $(VENV)/bin/python,$(PYTHON)),$(wildcard $(PYTHON)),python3)
gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(GPU_PYTHON) -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'torch sees no GPU')"
	$(CC) -std=c11 -O3 -shared -fPIC -fvisibility=hidden -fno-plt -DPy_LIMITED_API=0x030B0000 \
		$$($(GPU_PYTHON) -c "import numpy, sysconfig; \
			print('-isystem', numpy.get_include(), '-I', sysconfig.get_path('include'))") \
		$(wildcard csrc/*.c csrc/*/*.c) -o $(EXTENSION) -lpthread -lrt
	timeout 280 $(GPU_PYTHON) -m pytest -q -m cuda $(GPU_TESTS); tests=$$?; \
		timeout 170 $(GPU_PYTHON) -m bench.gpu $(GPU_BENCH) && exit $$tests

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
