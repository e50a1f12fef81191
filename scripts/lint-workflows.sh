#!/bin/sh
# Runs actionlint, taking it from conda-forge if it is not installed.
set -eu
PATH=$PATH:$PWD/build/actionlint/bin
if ! command -v actionlint >/dev/null; then
    if ! command -v micromamba >/dev/null; then
        echo "The workflows need actionlint, or micromamba to install it with." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$PWD/build/actionlint" -c conda-forge actionlint
fi
actionlint .github/workflows/*.yml
