#!/bin/sh
# Runs clang-tidy on every C file, each with the flags of its instruction set. Usage: tidy.sh [JOBS]
set -eu

if [ "${1:-}" != --file ]; then
    find src tests examples -name '*.c' ! -path '*/released/*' | sort | xargs -n 1 -P "${1:-2}" "$0" --file
    gpu=python/suregrad/backends/gpu
    clang-tidy --quiet $gpu/rows.cu -- -x cl -cl-std=CL1.2 -D__OPENCL_VERSION__=120 \
        -DSG_GROUP=256 -include $gpu/dialects.h -include $gpu/batches.h -fno-caret-diagnostics
    exit
fi

# The compiler's own folder, searched last, supplies an omp.h that clang-tidy's wheel lacks.
flags="-std=c11 -D_DEFAULT_SOURCE -Iinclude -Isrc -fopenmp -idirafter build/tidy"
flags="$flags -DTEST_ISA_NAMES=\"generic\""
mkdir -p build/tidy
sed 's/__malloc__ *([a-z_]*)/__malloc__/' "$(${CC:-cc} -print-file-name=include/omp.h)" \
    >"build/tidy/omp.h.$$"
mv "build/tidy/omp.h.$$" build/tidy/omp.h

case $2 in
*/avx2/*) flags="$flags -march=haswell" ;;
*/avx512*/*) flags="$flags -march=cooperlake" ;;
*/amx/*) flags="$flags -march=sapphirerapids" ;;
*/neon*/*)
    flags="$flags --target=aarch64-linux-gnu -march=armv8.2-a+bf16"
    flags="$flags -isystem /usr/aarch64-linux-gnu/include"
    ;;
esac
# shellcheck disable=SC2086
exec clang-tidy --quiet "$2" -- $flags -fno-caret-diagnostics
