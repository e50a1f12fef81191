name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - run: pipx run twine check --strict dist/*
      - name: The tag names the version in suregrad.h
        if: github.ref_type == 'tag'
        run: ls "dist/suregrad-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  # Each wheel is built from the sdist, which shows that to be complete.
  wheel:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        # torch has no wheels for Intel Macs.
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2022, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist-sdist
          path: dist
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for torch
        if: runner.os == 'Linux'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: python -m pip install "cibuildwheel>=4,<5"
      # The settings, and the tests that each wheel must pass on the newest torch, are in pyproject.toml.
      - run: python -m cibuildwheel --archs native --output-dir wheelhouse dist/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  oldest:
    name: The wheel on the oldest Python and torch
    needs: wheel
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2022, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          sparse-checkout: scripts
      - uses: actions/download-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: wheelhouse
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: python -m pip install --constraint scripts/oldest.txt wheelhouse/*.whl
      - run: python scripts/check_install.py

  # PyPI must list this workflow and the environment `pypi` as the project's trusted publisher.
  publish:
    if: github.ref_type == 'tag'
    needs: [sdist, wheel, oldest]
    runs-on: ubuntu-24.04
    environment:
      name: pypi
      url: https://pypi.org/p/suregrad
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
