LAB := $(shell scripts/install-lab --dir)
PYTHON_SOURCES = $(shell find bench cmd internal -name '*.py')

# make bench ONLY=Delta/orders SCALE=0.1 RUNS=1 LARGE=1
ONLY ?= .
SCALE ?= 1
RUNS ?= 3

# This leaves out a gRPC transport of the GCS SDK that is never used, and is slow to build and to start.
LEAN = disable_grpc_modules
export GOFLAGS += -tags=$(LEAN)

.PHONY: build test lint bench

build:
	CGO_ENABLED=0 go build -o bin/tailrace ./cmd/tailrace

# Results are not cached, because Go cannot see the servers and programs that tests run.
test:
	scripts/install-lab pg15 pg18 mysql readers minio azurite fake-gcs
	go tool gotestsum --format standard-quiet -- -count=1 -timeout 15m ./...

lint:
	scripts/install-lab lint readers
	go mod tidy -diff
	go vet -tags bench,$(LEAN) ./...
	"$(LAB)/lint/bin/golangci-lint" run
	"$(LAB)/lint/bin/shellcheck" .ci/run scripts/*
	"$(LAB)/readers/bin/ruff" check $(PYTHON_SOURCES)
	"$(LAB)/readers/bin/ruff" format --diff $(PYTHON_SOURCES)
	"$(LAB)/readers/bin/mypy" --strict $(PYTHON_SOURCES)

bench:
	scripts/install-lab pg15 readers peers
	CI=true go test -tags bench,$(LEAN) -v -count=1 -timeout 0 ./bench -run '$(ONLY)' -scale $(SCALE) -runs $(RUNS) $(if $(filter 1,$(LARGE)),-large)
