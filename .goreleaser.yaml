# Run as "make dist" on an Apple silicon Mac: that archive alone needs a C++ compiler, for Metal.
version: 2
project_name: zq
before:
  hooks:
    - sh -c 'mkdir -p completions && for shell in bash zsh fish; do CGO_ENABLED=0 go run ./cmd/zq completion $shell > completions/zq.$shell; done'
builds:
  - id: plain
    main: ./cmd/zq
    env: [CGO_ENABLED=0]
    flags: [-trimpath]
    ldflags: [-s]
    mod_timestamp: "{{ .CommitTimestamp }}"
    targets: [linux_amd64, linux_arm64, darwin_amd64, windows_amd64, windows_arm64]
  - id: metal
    main: ./cmd/zq
    env: [CGO_ENABLED=1]
    flags: [-trimpath]
    tags: [llama]
    ldflags: [-s]
    mod_timestamp: "{{ .CommitTimestamp }}"
    targets: [darwin_arm64]
archives:
  - formats: [tar.gz]
    format_overrides:
      - goos: windows
        formats: [zip]
    files: [LICENSE, NOTICE, README.md, docs/*, completions/*]
checksum:
  name_template: SHA256SUMS
release:
  draft: true
