name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    # Debian has the browser that the tests drive as an ordinary package.
    container: python:3.11-bookworm
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        # The oldest release that foveate takes, and the newest.
        torch: [torch==2.11.0, torch]
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: checkpoints
      - name: Install PyTorch's CPU build, which is gigabytes smaller
        run: |
          python -m venv .venv
          .venv/bin/pip install --quiet "$TORCH" --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run

  install:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 30
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - run: .ci/install
