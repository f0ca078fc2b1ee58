name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        command:
          - scripts/test
          - scripts/test-release torch==2.13.0 executorch==1.4.1
          - scripts/test-release torch==2.10.0 executorch==1.1.0 # the oldest that pyproject.toml allows
    runs-on: ubuntu-latest
    # The machine that the README promises: a stock Debian with Python and no GPU.
    container:
      image: python:3.11-bookworm
      options: --init --shm-size=2g
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: ${{ matrix.command }}
