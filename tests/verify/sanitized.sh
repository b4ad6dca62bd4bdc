#!/usr/bin/env bash
# Usage: sanitized.sh EXTENSION FOLDER PYTHON ARGUMENT...
# Runs Python on a copy of the package that has the sanitized extension. A report from any process
# is a failure, even from one whose exit status nobody looks at.
set -euo pipefail
extension=$1 folder=$2 python=$3
shift 3

rm -rf "$folder"
mkdir -p "$folder"
cp -r "$(dirname "$0")/../../shm_ring" "$folder"
cp "$extension" "$folder/shm_ring"
cd "$folder"

# greenlet copies the stack, which ASan would take for an overrun if its guards around local
# variables were there. The check of use after return moves them elsewhere.
options=detect_leaks=0:allocator_may_return_null=1:detect_stack_use_after_return=1

# ASan must be loaded first, and it needs the C++ runtime to be there when torch throws.
asan=$(${CC:-cc} -print-file-name=libasan.so)
sanitized() {
    LD_PRELOAD="$asan libstdc++.so.6" PYTHONPATH=$folder PYTHONMALLOC=malloc \
        ASAN_OPTIONS="$options:log_path=$folder/report" \
        UBSAN_OPTIONS="print_stacktrace=1:log_path=$folder/report" "$python" "$@"
}

sanitized -c "import os, shm_ring._core as core; assert core.__file__.startswith(os.getcwd())"
status=0
sanitized "$@" || status=$?
# Some tests ask for more memory than there is, and expect the refusal.
if grep -sv "WARNING: AddressSanitizer failed to allocate" report.*; then
    status=1
fi
exit $status
