version: "2"

linters:
  default: none
  enable: [depguard, errcheck, errorlint, forbidigo, govet, ineffassign, lll, revive, staticcheck, unused]

  settings:
    depguard:
      # Imports point down only. The rules are the layers of docs/architecture.md, top first: each denies
      # its packages to all folders but its own and those of the layers above. internal/base and job are
      # at the bottom. Tests may import from any layer.
      rules:
        commands:
          files:
            - $all
            - "!$test"
            - &commands "!${base-path}/{bindings,cmd,conformance,tools,internal/compute/asmgen}/**"
          deny:
            - { pkg: github.com/alecthomas/kong, desc: only commands parse flags }
            - { pkg: github.com/vbauerster/mpb, desc: only commands draw progress }
        reports:
          files:
            - $all
            - "!$test"
            - *commands
            - &reports "!${base-path}/{release,internal/report}/**"
          deny:
            - { pkg: github.com/zenlm/zq/release, desc: &up imports point down the layers of .golangci.yml }
            - { pkg: github.com/zenlm/zq/internal/report, desc: *up }
        serving:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - &serving "!${base-path}/{*.go,{bench,serve,internal/server,internal/quant/onload}/**}"
          deny:
            - { pkg: github.com/zenlm/zq$, desc: *up }
            - { pkg: github.com/zenlm/zq/bench, desc: *up }
            - { pkg: github.com/zenlm/zq/serve, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/server, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/quant/onload, desc: *up }
        quantize:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *serving
            - &quantize "!${base-path}/quantize/**"
          deny:
            - { pkg: github.com/zenlm/zq/quantize, desc: *up }
        jobs:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *serving
            - *quantize
            - &jobs "!${base-path}/{convert,eval,imatrix}/**"
          deny:
            - { pkg: github.com/zenlm/zq/convert, desc: *up }
            - { pkg: github.com/zenlm/zq/eval, desc: *up }
            - { pkg: github.com/zenlm/zq/imatrix, desc: *up }
        steps:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *serving
            - *quantize
            - *jobs
            - &steps "!${base-path}/internal/{measure,modelfile,quant}/**"
          deny:
            - { pkg: github.com/zenlm/zq/internal/measure, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/modelfile, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/quant, desc: *up }
        decode:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *serving
            - *quantize
            - *jobs
            - *steps
            - &decode "!${base-path}/internal/decode/**"
          deny:
            - { pkg: github.com/zenlm/zq/internal/decode, desc: *up }
        engine:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *serving
            - *quantize
            - *jobs
            - *steps
            - *decode
            - &engine "!${base-path}/internal/engine/**"
          deny:
            - { pkg: github.com/zenlm/zq/internal/engine, desc: *up }
        model:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *serving
            - *quantize
            - *jobs
            - *steps
            - *decode
            - *engine
            - &model "!${base-path}/internal/{model,text}/**"
          deny:
            - { pkg: github.com/zenlm/zq/internal/model/, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/text, desc: *up }
        storage:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *serving
            - *quantize
            - *jobs
            - *steps
            - *decode
            - *engine
            - *model
            - &storage "!${base-path}/internal/storage/**"
          deny:
            - { pkg: github.com/zenlm/zq/internal/storage, desc: *up }
        compute:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *serving
            - *quantize
            - *jobs
            - *steps
            - *decode
            - *engine
            - *model
            - *storage
            - &compute "!${base-path}/{gguf,kernels,internal/compute}/**"
          deny:
            - { pkg: github.com/zenlm/zq/gguf, desc: *up }
            - { pkg: github.com/zenlm/zq/kernels, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/compute, desc: *up }
        fixtures:
          files: [$all, "!$test", "!${base-path}/internal/testkit/**"]
          deny:
            - { pkg: github.com/zenlm/zq/internal/testkit, desc: only tests import it }

    lll:
      line-length: 120
      tab-width: 4

    forbidigo:
      analyze-types: true
      forbid:
        - pattern: ^(print|println|fmt\.Print(f|ln)?|log\.(Print|Fatal|Panic).*|os\.Std(in|out|err))$
          msg: only commands print; report through job.Progress or in the result
        - pattern: ^os\.(Getenv|LookupEnv|Environ|ExpandEnv)$
          msg: only commands read the environment; take the value as an option
        - pattern: ^os\.Exit$
          msg: only commands exit; return an error

  exclusions:
    rules:
      - linters: [forbidigo]
        path: ^(bindings|cmd|conformance|tools|internal/compute/asmgen|internal/testkit/testenv)/|_test\.go$
      # avo's generators are written to read like assembly.
      - linters: [revive, staticcheck]
        path: ^internal/compute/asmgen/
        text: should not use dot imports
      # Q4_K and q4_0 are the field's own terms.
      - linters: [revive]
        text: (?i)don't use (underscores|ALL_CAPS) in Go names(; use CamelCase|; \w+ (\w+ )?[it]?q\d_)
        source: (?i)\b[it]?q\d_

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

run:
  allow-parallel-runners: true
