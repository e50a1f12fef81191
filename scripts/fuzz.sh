#!/bin/sh
# Fuzzes the C interface under ASan and UBSan. Usage: fuzz.sh [SECONDS [libFuzzer's options]]
# To replay a failure, pass the file that it leaves to build/fuzz/fuzzer.
set -eu
seconds=${1:-30}
[ $# -eq 0 ] || shift
build=build/fuzz
mkdir -p $build

if ! echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
    clang -fsanitize=fuzzer,address,undefined -fopenmp -x c - -o $build/probe 2>/dev/null; then
    echo "The fuzzer needs Debian's packages clang, libclang-rt-dev and libomp-dev." >&2
    exit 1
fi

# Tracing comparisons would slow every loop, and the target has no magic values to discover.
cmake -S . -B $build --log-level=WARNING -DCMAKE_C_COMPILER=clang -DSUREGRAD_SANITIZE=ON \
    -DCMAKE_BUILD_TYPE=None -DCMAKE_RULE_MESSAGES=OFF -DCMAKE_TARGET_MESSAGES=OFF \
    -DCMAKE_C_FLAGS='-O1 -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp' >/dev/null
cmake --build $build --target suregrad_static --parallel "${JOBS:-2}"
# The target itself is not instrumented, so only the library's coverage guides the search.
rm -f $build/*.o
(cd $build && clang -std=c11 -O2 -g1 -Wall -Wextra -Wpedantic -Wshadow -Werror -I../../include \
    -c ../../tests/fuzz/*.c)
clang -fsanitize=fuzzer,address,undefined -fopenmp $build/*.o $build/libsuregrad.a -o $build/fuzzer

# LLVM's OpenMP loses a little memory of its own when the number of threads changes.
echo leak:libomp.so >$build/leaks
export LSAN_OPTIONS=suppressions=$build/leaks UBSAN_OPTIONS=print_stacktrace=1
export OMP_WAIT_POLICY=passive

echo "Fuzzing for $seconds seconds"
$build/fuzzer -seed=1 -max_total_time="$seconds" -max_len=256 -len_control=0 -use_cmp=0 \
    -timeout=120 -artifact_prefix=$build/ "$@" >$build/log 2>&1 || {
    grep -v -e '^#' -e NEW_FUNC $build/log >&2
    exit 1
}
grep -e DONE -e ^Done $build/log
