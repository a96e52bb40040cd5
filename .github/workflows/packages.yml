# Builds the archives, the wheels and the npm package, and keeps them as artifacts. It publishes nothing.
name: packages
on: workflow_dispatch
permissions:
  contents: read
jobs:
  archives:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with: {fetch-depth: 0}
      - uses: actions/setup-go@v6
        with: {go-version-file: go.mod}
      - uses: goreleaser/goreleaser-action@v6
        with: {install-only: true, version: "~> v2"}
      - run: make dist
      - run: make wheel-llama
        env: {MACOSX_DEPLOYMENT_TARGET: "14.0", ZQ_WHEEL_PLATFORM: macosx_14_0_arm64}
      - run: npm pack ./bindings/browser --pack-destination dist
      - uses: actions/upload-artifact@v4
        with: {name: archives, path: "dist/*.tar.gz\ndist/*.zip\ndist/*.whl\ndist/*.tgz\ndist/SHA256SUMS"}
  wheels:
    strategy:
      matrix:
        include:
          - {os: ubuntu-22.04, platform: manylinux_2_35_x86_64}
          - {os: ubuntu-22.04-arm, platform: manylinux_2_35_aarch64}
          - {os: macos-15-intel, platform: macosx_14_0_x86_64}
          - {os: windows-2025, platform: win_amd64}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with: {go-version-file: go.mod}
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - run: python -m pip wheel --no-deps --wheel-dir dist ./bindings/python
        env: {MACOSX_DEPLOYMENT_TARGET: "14.0", ZQ_WHEEL_PLATFORM: "${{ matrix.platform }}"}
      - uses: actions/upload-artifact@v4
        with: {name: "wheel-${{ matrix.platform }}", path: dist/*.whl}
