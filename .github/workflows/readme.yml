# The README's two commands, as a new user runs them. These machines show whether results are right, not speed.
name: README

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  run-and-test:
    strategy:
      fail-fast: false
      matrix:
        # MPS cannot allocate on the macos-14 image, and has computed wrongly on macos-26.
        os: [ubuntu-latest, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      # The virtual Mac's GPU runs out at about 1 GB, so MPS must not reserve its usual heaps of 1 GiB.
      PYTORCH_MPS_LOW_WATERMARK_RATIO: "0.000001"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make run
      - run: make test
