name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - if: runner.os == 'Linux'
        run: sudo apt-get -qq update && sudo apt-get -qq -y install redis-server
      - run: python -m pip install -c constraints.txt -r requirements-dev.txt
      # As `make quick`. Without CI set, a test whose server is missing is skipped.
      - run: >
          env -u CI python -m pytest -n auto --dist loadfile --quiet -m "not slow"
          tests/{common,kernels,ids,optim,engine,tables,layers,pipeline,processors,saving}

  newest-frameworks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install ".[torch,tensorflow]" hypothesis pytest pytest-timeout
      - run: python -m pytest tests/test_examples.py -k "the_code_in_the_docs and README"
