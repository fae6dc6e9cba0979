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
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-deploy]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # .ci/run installs Debian's packages. --init reaps the servers that tests kill.
    container:
      image: rust:1.95-bookworm
      options: --init --shm-size 1g
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: apt-get update -qq && apt-get install -qq --no-install-recommends python3-pip haproxy
      - run: rustup component add clippy rustfmt
      - run: ${{ matrix.command }}

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: docker build --tag leasepool .
      - run: docker run --rm --read-only --cap-drop ALL leasepool --version
