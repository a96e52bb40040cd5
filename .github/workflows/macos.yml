# The only place where Metal is compiled and run.
name: macOS
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  llama:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
      - run: make zq-llama
      - name: Find Metal, without which its test would skip
        run: ./zq-llama bench kernels --device metal --type Q4_K -r 1
      - run: make test-llama TESTFLAGS=-v
      - run: make test
