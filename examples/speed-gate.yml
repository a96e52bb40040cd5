# A GitHub Actions workflow that fails a pull request which makes zq slower. Copy it to
# .github/workflows. Both builds take turns on one runner, so the runner's speed cancels.
name: speed
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      CGO_ENABLED: "0"
    steps:
      - uses: actions/checkout@v4
        with:
          path: new
      - uses: actions/checkout@v4
        with:
          path: old
          ref: ${{ github.event.pull_request.base.sha }}
      - uses: actions/setup-go@v5
        with:
          go-version-file: new/go.mod
          cache-dependency-path: new/go.sum
      - name: Build both
        run: |
          go -C new build -o ../zq-new ./cmd/zq
          go -C old build -o ../zq-old ./cmd/zq
      - name: Compare
        shell: bash
        run: |
          ./zq-new bench --shape qwen3-0.6b --type Q4_K_M -p 256 -n 64 --peer ./zq-old \
            --max-regression 5% --time-limit 10m --format markdown | tee -a "$GITHUB_STEP_SUMMARY"
