# "build" and "test" need only Go. The other targets install their pinned tools
# under TOOLS, once: each folder's name holds the version of what is in it.
TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/zq-tools
PYTHON ?= python3
QEMU ?= qemu-aarch64
FUZZTIME ?= 10s
FUZZMINIMIZE ?= 10x
PYTESTFLAGS ?=
TESTFLAGS ?=

GOLANGCI_VERSION := 2.12.2
APIDIFF_VERSION := v0.0.0-20261211212107-2c960c75c82f
UV_VERSION := 0.13.15
LLAMA_VERSION := 9222

export CGO_ENABLED := 0

tools := $(abspath $(TOOLS))
checksum = $(firstword $(shell cksum < $(1)))
golangci_env := $(tools)/golangci-lint-$(GOLANGCI_VERSION)
golangci := $(golangci_env)/bin/golangci-lint
apidiff := $(tools)/apidiff-$(APIDIFF_VERSION)/apidiff
uv_env := $(tools)/uv-$(UV_VERSION)
lint_env := $(tools)/lint-$(call checksum,.ci/requirements.txt)
conformance_env := $(tools)/conformance-$(call checksum,conformance/requirements.txt)
bindings_env := $(tools)/bindings-$(call checksum,bindings/tests/requirements.txt)
cuda_env := $(tools)/cuda-$(call checksum,internal/compute/gpu/kernels/requirements.txt)
llama_env := $(tools)/llama.cpp-$(LLAMA_VERSION)
generated := internal/compute/simd internal/compute/matmul bindings/browser/kernels.wasm

.PHONY: build zq-llama dist wheel wheel-llama test test-llama test-loading test-libllama test-bindings lint lint-go lint-python generate generate-check ptx ptx-check gpu-check api api-update platforms cross fuzz conformance

build:
	go build -trimpath -o . ./cmd/zq

test:
	go test ./...

# The module's own package of bindings cannot be built from its zip, so ours names the headers.
# It leaves assertions on in the kernels and repacking off, unlike llama.cpp's own build.
# MARCH is what llama.cpp is compiled for: the binary runs only on processors that have as much.
MARCH ?= $(if $(filter Darwin,$(shell uname -s)),,-march=native)
ollama = $(shell go mod download github.com/ollama/ollama && go list -m -f '{{.Dir}}' github.com/ollama/ollama)
with_llama = CGO_ENABLED=1 CGO_CFLAGS='$(strip -O3 $(MARCH))' CGO_CXXFLAGS='$(strip -O3 $(MARCH))' \
	CGO_CPPFLAGS='-DNDEBUG -DGGML_USE_CPU_REPACK $(addprefix -I$(ollama)/,llama/llama.cpp/include $(addprefix ml/backend/ggml/ggml/,include src src/ggml-cpu))'

ollama_include = $(ollama)/llama/llama.cpp/include:$(ollama)/ml/backend/ggml/ggml/include

zq-llama:
	$(with_llama) go build -trimpath -tags llama -o $@ ./cmd/zq

test-llama:
	$(with_llama) ZQ_TEST_ENGINE=llama ZQ_TEST_LLAMA_INCLUDE=$(ollama_include) \
		go test -trimpath -tags llama $(TESTFLAGS) ./internal/compute/llamacpp ./internal/engine ./serve
	$(with_llama) go test -trimpath -tags llama -run Llama $(TESTFLAGS) ./cmd/zq

# LLAMA_LIB names a libllama to load in place of conda-forge's, and LLAMA_INCLUDE the folders of its headers.
test-libllama test-loading: export ZQ_TEST_LLAMA_LIB = $(or $(LLAMA_LIB),$(llama_env)/lib)
test-libllama test-loading: export ZQ_TEST_LLAMA_INCLUDE = $(if $(LLAMA_LIB),$(LLAMA_INCLUDE),$(llama_env)/include)
test-loading: $(if $(LLAMA_LIB),,$(llama_env)/installed)
	go test $(TESTFLAGS) ./internal/compute/llamacpp
	go test -run Llama -skip LlamaBenches $(TESTFLAGS) ./cmd/zq

# Some tests compare answers across batches, which differ when Vulkan computes in 16 bits.
test-libllama: export GGML_VK_DISABLE_F16 = 1
test-libllama: test-loading
	ZQ_TEST_ENGINE=llama go test -p 1 $(TESTFLAGS) ./internal/engine ./serve
	go test -run LlamaBenches $(TESTFLAGS) ./cmd/zq

dist:
	$(with_llama) goreleaser release --snapshot --clean

wheel:
	$(PYTHON) -m pip wheel --no-deps --wheel-dir dist ./bindings/python

wheel-llama:
	$(with_llama) GOFLAGS=-tags=llama $(MAKE) wheel

test-bindings: $(bindings_env)/installed
	$(bindings_env)/bin/python -m pytest bindings/tests $(PYTESTFLAGS)

lint: lint-go lint-python

# golangci-lint's cache matches by content but keeps absolute paths. Findings from another checkout
# would come back under that one's paths, which the exclusions miss, so each checkout has its own.
lint-go: export GOLANGCI_LINT_CACHE := $(golangci_env)/cache-$(firstword $(shell pwd | cksum))
lint-go: $(golangci_env)/installed
	@files=$$(gofmt -l .) && test -z "$$files" || { echo "run gofmt -w on:" $$files >&2; exit 1; }
	go vet ./...
	$(golangci) run ./...
	cd internal/compute/asmgen && go vet ./... && $(golangci) run --config ../../../.golangci.yml ./...

lint-python: $(lint_env)/installed
	$(lint_env)/bin/ruff check .
	$(lint_env)/bin/ruff format --check .
	$(lint_env)/bin/mypy

generate:
	cd internal/compute/asmgen && go run ./vector -pkg simd -out ../simd/vector_amd64.s -stubs ../simd/stubs_amd64.go -table ../simd/table_amd64.go
	cd internal/compute/asmgen && go run ./product -pkg matmul -out ../matmul/product_amd64.s -stubs ../matmul/stubs_amd64.go -table ../matmul/table_amd64.go
	cd internal/compute/asmgen && go run ./neon
	cd internal/compute/asmgen && go run ./simd128
	gofmt -w internal/compute/simd internal/compute/matmul

generate-check: generate
	@git diff --stat --exit-code -- $(generated) || { echo 'the generated kernels are stale: run "make generate" and commit them' >&2; exit 1; }

ptx: $(cuda_env)/installed
	$(cuda_env)/bin/python internal/compute/gpu/kernels/compile.py

# The second step holds the stand-in driver to NVIDIA's own declarations.
ptx-check: ptx
	@test -z "$$(git status --porcelain -- internal/compute/gpu/ptx)" || { echo 'the PTX is stale: run "make ptx" and commit it' >&2; exit 1; }
	$(CXX) -std=c++17 -fsyntax-only -DNVIDIA_HEADER -I$$(echo $(cuda_env)/lib/*/site-packages/nvidia/cuda_runtime/include) -Iinternal/compute/gpu/rig internal/compute/gpu/rig/driver.cpp

gpu-check:
	go test -c -trimpath -ldflags '-X github.com/zenlm/zq/internal/compute/gpu/gputest.target=card' -o gpu-check ./internal/compute/gpu/gputest

api: $(apidiff)
	APIDIFF=$(apidiff) bash .ci/api-test
	APIDIFF=$(apidiff) bash .ci/api check

api-update: $(apidiff)
	APIDIFF=$(apidiff) bash .ci/api update

# Each build of everything takes minutes with a cold cache, so "cross" takes only the packages
# with code for one system or processor.
SCOPE ?= ./...
TARGETS ?= $(foreach system,linux darwin windows,$(system)/amd64 $(system)/arm64)
platforms:
	set -e; for target in $(TARGETS); do GOOS=$${target%/*} GOARCH=$${target#*/} go build $(SCOPE); done
	GOOS=js GOARCH=wasm go build $(SCOPE)

# The compiler fuses multiply and add on arm64 and at GOAMD64=v3, so these runs
# show that the encoders' bytes do not depend on it. Without nocuda, qemu would need arm64's glibc.
# qemu's own processor has i8mm and BF16, and the Neoverse N1 has neither.
cross: SCOPE = $(addprefix ./internal/,base/atomicfile base/filestamp base/memory base/mmap base/parallel compute/matmul compute/simd)
cross: TARGETS = darwin/arm64 windows/amd64
cross: platforms
	@command -v $(QEMU) > /dev/null || { echo "$(QEMU) is not on PATH: install qemu-user, or set QEMU" >&2; exit 1; }
	GOOS=linux GOARCH=arm64 go test -tags nocuda -exec $(QEMU) ./internal/compute/simd ./internal/compute/matmul ./internal/compute/linalg
	GOOS=linux GOARCH=arm64 go test -tags nocuda -exec '$(QEMU) -cpu neoverse-n1' ./internal/compute/matmul ./internal/compute/linalg -run 'BatchInvariant|Gram'
	GOOS=linux GOARCH=arm64 go test -tags nocuda -exec $(QEMU) ./internal/compute/quantblock ./internal/engine -run 'SameBytes|Decoders|StaysFinite|TestLogits'
	GOOS=linux GOARCH=arm64 go vet ./internal/compute/simd ./internal/compute/matmul
	GOOS=js GOARCH=wasm go test -tags simd128 -exec 'node "$(CURDIR)/bindings/browser/test/exec.js"' ./internal/compute/simd ./internal/compute/matmul
	GOAMD64=v3 go test ./internal/compute/quantblock

# "go test -fuzz" takes one target of one package at a time. Left to itself, it spends up to a minute on
# minimizing each input that reaches new code, and makes hardly any runs in FUZZTIME.
fuzz:
	@failed=; for folder in $$(go list -f '{{.Dir}}' $(SCOPE)); do \
		for target in $$(grep -ohs '^func Fuzz[A-Za-z0-9_]*' "$$folder"/*_test.go | cut -c6-); do \
			echo "$$folder $$target"; \
			go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime $(FUZZMINIMIZE) "$$folder" || \
				failed="$$failed $${folder##*/}:$$target"; \
		done; \
	done; \
	test -z "$$failed" || { echo "these targets failed:$$failed" >&2; exit 1; }

# LLAMA_BIN names a folder of llama.cpp programs to use in place of conda-forge's.
conformance: $(conformance_env)/installed $(if $(LLAMA_BIN),,$(llama_env)/installed)
	LLAMA_BIN=$(or $(LLAMA_BIN),$(llama_env)/bin) $(conformance_env)/bin/python -m pytest $(PYTESTFLAGS)

$(apidiff):
	GOBIN=$(@D) go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)

# An "installed" file is written last, so an interrupted installation starts again.
$(uv_env)/installed:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet uv==$(UV_VERSION)
	touch $@

$(lint_env)/installed: requirements := .ci/requirements.txt
$(conformance_env)/installed: requirements := conformance/requirements.txt
$(cuda_env)/installed: requirements := internal/compute/gpu/kernels/requirements.txt
$(bindings_env)/installed: requirements := bindings/tests/requirements.txt
$(lint_env)/installed $(conformance_env)/installed $(cuda_env)/installed $(bindings_env)/installed: | $(uv_env)/installed
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(uv_env)/bin/uv pip install --quiet --python $(@D)/bin/python --requirements $(requirements)
	touch $@

# golangci-lint comes ready-built because compiling it takes minutes on 2 cores.
$(golangci_env)/installed: package := golangci-lint=$(GOLANGCI_VERSION)
$(llama_env)/installed: package := llama.cpp=$(LLAMA_VERSION)=cpu*
$(llama_env)/installed: otherwise := , or set LLAMA_BIN to the folder that holds llama-quantize and the other programs of llama.cpp b$(LLAMA_VERSION)
$(golangci_env)/installed $(llama_env)/installed:
	@command -v micromamba > /dev/null || { echo "micromamba is not on PATH, and it installs $(package): install micromamba$(otherwise)" >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(@D) --override-channels --channel conda-forge '$(package)'
	touch $@
