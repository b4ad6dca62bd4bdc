# The queue's checks, but for the stepper's, which are part of `ptrace`.

.PHONY: queue queue-tsan queue-asan queue-fuzz queue-aarch64 queue-model queue-mutants

QUEUE_BINDING_TESTS := $(patsubst %,$(ROOT)/tests/queue/test_queue_%.py,oracle races damage instances)

queue: queue-mutants queue-model queue-tsan queue-asan queue-fuzz queue-aarch64

queue-tsan: $(BUILD)/tsan/queue_stress
	TSAN_OPTIONS=halt_on_error=1 $(FIXED_ADDRESSES) $< 1

queue-asan: $(BUILD)/asan/queue_stress
	$(FIXED_ADDRESSES) $< 3

queue-fuzz: $(BUILD)/asan/queue_fuzz
	$(FIXED_ADDRESSES) $< $(SEED) 2000

queue-aarch64: $(BUILD)/aarch64/queue_stress
	qemu-aarch64 $< 3

queue-model:
	$(PYTHON) queue_model.py $(CSRC) $(BUILD)/model $(ONLY)

queue-mutants:
	ulimit -c 0; $(PYTHON) queue_mutants.py $(CSRC) $(BUILD)/queue-mutants

define queue_flavour
$(BUILD)/$(1)/queue_%: $$($(1)_base) $(BUILD)/$(1)/queue_%.o
	$($(1)) $(COMMON) $$^ -o $$@ $(2)
endef
comma := ,
$(eval $(call queue_flavour,tsan,-Wl$(comma)--wrap=sr_os_map_file$(comma)--wrap=sr_os_unmap))
$(foreach name,plain asan aarch64,$(eval $(call queue_flavour,$(name))))
