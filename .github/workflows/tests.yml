name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # The lists of the released interface are checked against their history.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Two builds of torch do not fit beside the runner's own toolchains.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
