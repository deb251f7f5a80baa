# `make help` lists the targets.

PREFIX     ?= /usr/local
SYSCONFDIR ?= /etc
ARCH       ?= $(shell go env GOARCH)
FUZZTIME   ?= 30s
# A release's number. Without one, the commands report what Go knows of the checkout.
VERSION    ?=

GOLANGCI_LINT := scripts/go-tool github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
NFPM          := scripts/go-tool github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0

BIN      := bin
GO_BUILD := go build -ldflags '-X github.com/roced/roced/internal/version.release=$(VERSION)'
# One package at a time: each starts daemons, spinning programs or a guest, and needs the cores.
GO_TEST  := scripts/as-root go test -p 1 -count 1

export PATH := $(PATH):$(CURDIR)/build/tools

.PHONY: build demo test soak bench lint generate clean help
.PHONY: lab-setup test-setup lint-go lint-c vet check-generated check-arm64

build: ## Build roced, rocectl and the preload library into bin/
	@command -v $(firstword $(CC)) >/dev/null || scripts/install-packages build
	CGO_ENABLED=0 $(GO_BUILD) -o $(BIN)/ ./cmd/roced
	$(GO_BUILD) -o $(BIN)/ ./cmd/rocectl
	$(MAKE) -C preload OUT=$(abspath $(BIN))

demo: ## Move data between two nodes in network namespaces; needs only Go and root
	CGO_ENABLED=0 $(GO_BUILD) -o build/demo/ ./cmd/roced ./cmd/rocectl
	scripts/as-root build/demo/rocectl demo

test: test-setup ## Run the tests, as root, after installing the Debian packages that are missing
	@go list -export -deps -test ./... >/dev/null # compiles on every core
	$(GO_TEST) ./...

soak: test-setup ## Run the long tests, every fuzz target, and the tests under the race detector
	$(GO_TEST) -tags soak -run '^TestSoak' -timeout 90m ./...
	scripts/as-root scripts/fuzz $(FUZZTIME)
	$(GO_TEST) -race -timeout 30m ./...

bench: lab-setup ## Measure roced beside TCP, raw AF_XDP and kernel rxe; takes BENCHFLAGS
	scripts/as-root go run ./tests/bench $(BENCHFLAGS)

lint: lint-go vet lint-c check-generated check-arm64 ## Run the static checks

generate: ## Compile the XDP classifier again
	@scripts/install-packages generate
	go generate ./...

clean: ## Remove what was built
	rm -rf bin build dist

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "%-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

lab-setup:
	@scripts/install-packages build lab
	@go mod download
	@apt-cache show linux-image-6.12-amd64 >/dev/null 2>&1 || scripts/as-root apt-get -qq update
	@scripts/as-root tests/lab/rxe-vm -p >/dev/null

test-setup:
	@scripts/install-packages build lab test
	@scripts/unpack-promtool build/tools
	@$(MAKE) --no-print-directory lab-setup

lint-go:
	$(GOLANGCI_LINT) run --allow-parallel-runners

vet:
	go vet -tags soak ./...

lint-c:
	@scripts/install-packages build lint
	$(MAKE) -C preload tidy

check-generated:
	@scripts/install-packages generate
	scripts/check-generated

check-arm64:
	GOARCH=arm64 CGO_ENABLED=0 go build ./cmd/...
