#!/bin/sh
# Builds and runs the C tests for one platform. Usage: test-c.sh PLATFORM [JOBS]
set -eu
platform=$1
jobs=${2:-2}
build=build/$platform
only=.

need() {
    command -v "$1" >/dev/null && return
    echo "The $platform tests need $1, from Debian's package $2." >&2
    exit 1
}

can_sanitize() {
    mkdir -p build
    echo 'int main(void) { return 0; }' |
        ${CC:-cc} -fsanitize=address,undefined -x c - -o build/sanitizer-probe 2>/dev/null
}

case $platform in
native)
    set --
    ;;
sanitized)
    if [ -z "${CI:-}" ] && ! can_sanitize; then
        echo "NOT RUN: this compiler has no ASan and UBSan runtime (libasan, libubsan)." >&2
        exit 0
    fi
    set -- -DSUREGRAD_SANITIZE=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1
    ;;
no-openmp)
    set -- -DSUREGRAD_OPENMP=OFF
    ;;
clang)
    need clang clang
    set -- -DCMAKE_C_COMPILER=clang
    ;;
no-avx)
    need qemu-x86_64 qemu-user
    export SUREGRAD_TEST_BEST_ISA=generic
    set -- '-DSUREGRAD_TEST_EMULATOR=qemu-x86_64;-cpu;Nehalem'
    ;;
amx)
    export SUREGRAD_TEST_BEST_ISA=amx
    only=amx
    set -- -DSUREGRAD_EMULATE_AMX=ON -DSUREGRAD_SANITIZE=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1
    ;;
aarch64)
    need aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu
    need qemu-aarch64 qemu-user
    export SUREGRAD_TEST_BEST_ISA=neonbf16
    set -- -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
        -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
        '-DSUREGRAD_TEST_EMULATOR=qemu-aarch64;-cpu;max;-L;/usr/aarch64-linux-gnu'
    ;;
windows)
    compiler=x86_64-w64-mingw32-gcc
    need $compiler gcc-mingw-w64-x86-64
    need wine wine
    WINEPATH="$PWD/$build"
    for runtime in libgomp-1.dll libwinpthread-1.dll; do
        WINEPATH="$WINEPATH;$(dirname "$($compiler -print-file-name=$runtime)")"
    done
    # A prefix links to the file system's root, so one in the tree would send packaging tools there.
    WINEPREFIX=$(mktemp -d)
    trap 'rm -rf "$WINEPREFIX" || true' EXIT
    export WINEPATH WINEPREFIX WINEDEBUG=-all
    set -- -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 \
        -DCMAKE_C_COMPILER=$compiler -DSUREGRAD_TEST_EMULATOR=wine
    ;;
*)
    echo "There is no platform $platform." >&2
    exit 2
    ;;
esac

echo "C tests: $platform"
cmake -S . -B "$build" --log-level=WARNING -DSUREGRAD_TESTS=ON -DSUREGRAD_WERROR="${CI:-OFF}" \
    -DCMAKE_RULE_MESSAGES=OFF -DCMAKE_TARGET_MESSAGES=OFF "$@" >/dev/null
cmake --build "$build" --parallel "$jobs"
ctest --test-dir "$build" --output-on-failure --no-tests=error --timeout 900 \
    --tests-regex "$only"
