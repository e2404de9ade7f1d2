name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Fetch the corpus, so that no test skips
        run: make install && .venv/bin/lit-moe download
        env:
          LIT_MOE_DATA_DIR: ${{ runner.temp }}/data
      - run: bash .ci/run
        env:
          LIT_MOE_DATA_DIR: ${{ runner.temp }}/data
