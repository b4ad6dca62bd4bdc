# The heavy checks; docs/guarantees.md says what each one shows. Each is a target of its own.

ROOT := $(abspath ../..)
PYTHON ?= $(ROOT)/.venv/bin/python
CSRC ?= $(ROOT)/csrc
BUILD ?= $(ROOT)/build/verify
JOBS ?= $(shell nproc)
SEED ?= 1
CASES ?= 20000
SPEC_CASES ?= 3000

CORE := $(filter-out python/%,$(patsubst $(CSRC)/%.c,%,$(wildcard $(CSRC)/*/*.c)))
HEADERS := $(shell find $(CSRC) -name '*.h') $(wildcard *.h) Makefile
COMMON := -std=c11 -D_GNU_SOURCE -Wall -Wextra -Wshadow -Werror -pthread -I$(CSRC)

# So that the checks of a Latest reach its large values without copying megabytes. It is whole pages.
COMMON += -DSR_LARGE_VALUE=65536

# With the usual time, a stress test would seldom sleep.
SLEEPY := -DBRISK_YIELD_TIME=YIELD_TIME

# How each flavour is compiled. A load-linked loop never ends under single-step, hence LSE atomics.
plain := $(CC) -O2 $(if $(filter aarch64,$(shell uname -m)),-march=armv8.1-a)
tsan := $(CC) -O1 -g -fsanitize=thread -fno-builtin -Wno-tsan $(SLEEPY)
asan := $(CC) -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -fPIC $(SLEEPY)
aarch64 := aarch64-linux-gnu-gcc -O2 -static $(SLEEPY)

# With addresses randomised, gcc's sanitizers fail to start on some kernels.
FIXED_ADDRESSES := $(shell setarch -R true 2>/dev/null && echo setarch -R)

.PHONY: all ptrace tsan asan model mutants fuzz aarch64 binding fuzz-spec
.SECONDARY:
.SILENT:

# Without a /dev/shm of their own, the binding's tests would take other checks' segments for leaks.
all:
	$(MAKE) -j$(JOBS) -Otarget --no-print-directory \
		mutants ptrace model tsan asan fuzz aarch64 fuzz-spec queue latest
	$(MAKE) --no-print-directory binding

ptrace: $(BUILD)/plain/step
	$< "$(ONLY)"

tsan: $(BUILD)/tsan/stress
	TSAN_OPTIONS=halt_on_error=1 $(FIXED_ADDRESSES) $< "$(ONLY)"

asan: $(BUILD)/asan/stress
	$(FIXED_ADDRESSES) $< "$(ONLY)"

fuzz: $(BUILD)/asan/fuzz
	$(FIXED_ADDRESSES) $< $(SEED) $(CASES)

# qemu-user has no ptrace, so the stepper is only compiled.
aarch64: $(BUILD)/aarch64/stress $(BUILD)/aarch64/fuzz $(BUILD)/aarch64/step
	qemu-aarch64 $(BUILD)/aarch64/stress
	qemu-aarch64 $(BUILD)/aarch64/fuzz $(SEED) 3000

model:
	$(PYTHON) model.py $(CSRC) $(BUILD)/model $(ONLY)

mutants:
	ulimit -c 0; $(PYTHON) mutants.py $(CSRC) $(BUILD)/mutants

define flavour
$(BUILD)/$(1)/core/%.o: $(CSRC)/%.c $(HEADERS)
	mkdir -p $$(@D)
	$($(1)) $(COMMON) $$(EXTRA) -c $$< -o $$@

$(BUILD)/$(1)/%.o: %.c $(HEADERS)
	mkdir -p $$(@D)
	$($(1)) $(COMMON) -DFLAVOUR='"$(1)"' -c $$< -o $$@

$(1)_base := $(CORE:%=$(BUILD)/$(1)/core/%.o) $(BUILD)/$(1)/harness.o

$(BUILD)/$(1)/stress: $$($(1)_base) $(BUILD)/$(1)/stress.o
	$($(1)) $(COMMON) $$^ -o $$@

$(BUILD)/$(1)/step: $$($(1)_base) $(patsubst %.c,$(BUILD)/$(1)/%.o,$(wildcard step*.c))
	$($(1)) $(COMMON) $$^ -o $$@ \
		-Wl,-z,now,--wrap=sr_os_now,--wrap=sr_os_now_roughly,--wrap=sr_os_futex_wait

$(BUILD)/$(1)/fuzz: $$($(1)_base) $(patsubst %.c,$(BUILD)/$(1)/%.o,$(wildcard fuzz*.c))
	$($(1)) $(COMMON) $$^ -o $$@ \
		-Wl,--wrap=sr_os_reserve_addresses,--wrap=sr_os_map_file,--wrap=sr_os_unmap
endef
$(foreach name,plain tsan asan aarch64,$(eval $(call flavour,$(name))))

# The binding under ASan and UBSan, in a copy of the package.
BINDING := $(patsubst $(CSRC)/%.c,$(BUILD)/asan/core/%.o,$(shell find $(CSRC) -name '*.c'))

$(BUILD)/asan/core/python/%.o: EXTRA = -U_GNU_SOURCE -DPy_LIMITED_API=0x030B0000 \
	$(shell $(PYTHON) -c "import numpy, sysconfig; \
		print('-isystem', numpy.get_include(), '-isystem', sysconfig.get_path('include'))")

$(BUILD)/asan/_core.abi3.so: $(BINDING)
	$(asan) -shared -pthread $^ -o $@

sanitized = CC="$(CC)" $(FIXED_ADDRESSES) ./sanitized.sh $< $(BUILD)/$@ $(PYTHON)

binding: $(BUILD)/asan/_core.abi3.so
	$(sanitized) -m pytest -q -p no:cacheprovider $(ROOT)/tests/ring $(ROOT)/tests/channel \
		$(ROOT)/tests/latest/test_latest.py $(QUEUE_BINDING_TESTS)

fuzz-spec: $(BUILD)/asan/_core.abi3.so
	$(sanitized) $(CURDIR)/fuzz_spec.py $(SEED) $(SPEC_CASES)

include queue.mk latest.mk
