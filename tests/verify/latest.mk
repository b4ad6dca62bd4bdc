# The checks of a Latest, but for the stepper's, which are part of `ptrace`.

.PHONY: latest latest-fuzz latest-model latest-mutants

latest: latest-mutants latest-model latest-fuzz

latest-fuzz: $(BUILD)/asan/latest_fuzz
	$(FIXED_ADDRESSES) $< $(SEED) 400

latest-model:
	$(PYTHON) latest_model.py $(CSRC) $(BUILD)/model $(ONLY)

latest-mutants:
	ulimit -c 0; $(PYTHON) latest_mutants.py $(CSRC) $(BUILD)/latest-mutants

$(BUILD)/asan/latest_fuzz: $(asan_base) $(BUILD)/asan/latest_fuzz.o
	$(asan) $(COMMON) $^ -o $@
