version: "2"

linters:
  default: none
  enable: [depguard, errcheck, errorlint, forbidigo, govet, ineffassign, revive, staticcheck, unused]

  settings:
    depguard:
      # Imports point down only. The rules are the layers, top first: each denies its
      # packages to all folders but its own and those of the layers above. A package
      # that no rule names is at the bottom: job, and internal's allocate, atomicfile, cuda, kvdisk,
      # mapped, page, parallel, pyjson, simd, usage and version. Tests may import from any layer.
      rules:
        commands:
          files:
            - $all
            - "!$test"
            - &commands "!${base-path}/{bindings,cmd,conformance,tools,internal/generate}/**"
          deny:
            - { pkg: github.com/alecthomas/kong, desc: only commands parse flags }
            - { pkg: github.com/vbauerster/mpb, desc: only commands draw progress }
        reports:
          files:
            - $all
            - "!$test"
            - *commands
            - &reports "!${base-path}/{release,internal/reports}/**"
          deny:
            - { pkg: github.com/zenlm/zq/internal/reports, desc: &up imports point down the layers of .golangci.yml }
            - { pkg: github.com/zenlm/zq/release, desc: *up }
        bench:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - &bench "!${base-path}/{zq.go,{bench,serve,internal/{host,isq,loadtest,mcp,protocol}}/**}"
          deny:
            - { pkg: github.com/zenlm/zq/bench, desc: *up }
            - { pkg: github.com/zenlm/zq/serve, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/host, desc: *up }
            - { pkg: github.com/zenlm/zq$, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/isq, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/loadtest, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/mcp, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/protocol, desc: *up }
        quantize:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *bench
            - &quantize "!${base-path}/quantize/**"
          deny:
            - { pkg: github.com/zenlm/zq/quantize, desc: *up }
        jobs:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *bench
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
            - *bench
            - *quantize
            - *jobs
            - &steps "!${base-path}/internal/{calibrate,decode,describe,fold,kernelbench,layerwise,reply,rework,schedule,score,shape,steer,transcode,trial,verify}/**"
          deny:
            - { pkg: github.com/zenlm/zq/internal/calibrate, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/decode, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/describe, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/fold, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/kernelbench, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/layerwise, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/reply, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/rework, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/schedule, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/steer, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/trial, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/verify, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/score, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/shape, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/transcode, desc: *up }
        engine:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *bench
            - *quantize
            - *jobs
            - *steps
            - &engine "!${base-path}/internal/engine/**"
          deny:
            - { pkg: github.com/zenlm/zq/internal/engine, desc: *up }
        source:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *bench
            - *quantize
            - *jobs
            - *steps
            - *engine
            - &source "!${base-path}/internal/source/**"
          deny:
            - { pkg: github.com/zenlm/zq/internal/source, desc: *up }
        model:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *bench
            - *quantize
            - *jobs
            - *steps
            - *engine
            - *source
            - &model "!${base-path}/internal/{language,model}/**"
          deny:
            - { pkg: github.com/zenlm/zq/internal/language, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/model, desc: *up }
        inputs:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *bench
            - *quantize
            - *jobs
            - *steps
            - *engine
            - *source
            - *model
            - &inputs "!${base-path}/internal/{adapter,answer,chat,checkpoint,corpus,deltafile,dequantize,grammar,hub,importance,mix,sample,tokenizer}/**"
          deny:
            - { pkg: github.com/zenlm/zq/internal/adapter, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/answer, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/chat, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/grammar, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/checkpoint, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/corpus, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/deltafile, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/dequantize, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/hub, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/importance, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/mix, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/sample, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/tokenizer, desc: *up }
        formats:
          files:
            - $all
            - "!$test"
            - *commands
            - *reports
            - *bench
            - *quantize
            - *jobs
            - *steps
            - *engine
            - *source
            - *model
            - *inputs
            - &formats "!${base-path}/{gguf,kernels,internal/block,internal/matrix,internal/dense,internal/gptq,internal/gpu,internal/llamacpp,internal/rows}/**"
          deny:
            - { pkg: github.com/zenlm/zq/gguf, desc: *up }
            - { pkg: github.com/zenlm/zq/kernels, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/block, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/matrix, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/dense, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/gptq, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/gpu, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/llamacpp, desc: *up }
            - { pkg: github.com/zenlm/zq/internal/rows, desc: *up }
        fixtures:
          files: [$all, "!$test"]
          deny:
            - { pkg: github.com/zenlm/zq/internal/testenv, desc: only tests import it }
            - { pkg: github.com/zenlm/zq/internal/testmodel, desc: only tests import it }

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
        path: ^(bindings|cmd|conformance|tools|internal/generate|internal/testenv)/|_test\.go$
      # avo's generators are written to read like assembly.
      - linters: [revive, staticcheck]
        path: ^internal/generate/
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
