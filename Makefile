# `make help` lists the targets.

PREFIX   ?= /usr/local
ARCH     ?= $(shell go env GOHOSTARCH)
VERSION  ?= $(shell scripts/version)
FUZZTIME ?= 10s
ENDURANCE ?= 2m

GOLANGCI_LINT := scripts/go-tool github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
NFPM          := scripts/go-tool github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0

export GO_LDFLAGS := -X github.com/roced/roced/internal/version.release=$(VERSION)
BIN      := bin
DIST     := dist
STAGE    := build/root
GO_BUILD := go build -ldflags '$(LINK_FLAGS) $(GO_LDFLAGS)'
# The stubs of an old glibc that preload/Makefile leaves. Go puts its own flags after those of the linker's command.
ON_FLOOR = -extld "$(CC) -L$(abspath $(BIN))/.glibc"
# One package at a time: each starts daemons, spinning programs or a guest, and needs the cores.
GO_TEST  := scripts/as-root go test -p 1 -count 1

PACKAGE  = build/package-$(ARCH)
IMAGE    = build/image-$(ARCH)
IMAGE_NAME ?= localhost/roced:latest
CROSS_CC = $(if $(filter-out $(shell go env GOHOSTARCH),$(ARCH)),$(if $(filter arm64,$(ARCH)),aarch64,x86_64)-linux-gnu-gcc)

# The parts of make soak. Each of the two "rest" parts takes every package that the others leave.
SOAK_PARTS := $(addprefix soak-,simulation reliability endurance stock containers arm64 rest fuzz race-dataplane race-units race-stock race-reliability race-rest)
SOAK_TEST  := $(GO_TEST) -tags soak -timeout 30m -run '^TestSoak'
RACE_TEST  := $(GO_TEST) -race -timeout 30m
# $(call except,FLAGS,ALL,SOME) lists the packages of ALL that are not among SOME.
except = $(filter-out $(shell go list $1 $3),$(shell go list $1 $2))

# sudo leaves Go's usual home out of PATH.
export PATH := $(PATH):/usr/local/go/bin:$(CURDIR)/build/tools

.PHONY: build demo test soak bench lint generate install uninstall package image clean help
.PHONY: stage lab-setup test-setup $(SOAK_PARTS) lint-go lint-c vet check-generated check-arm64

build: ## Build roced, rocectl and the preload library into bin/
	@command -v $(firstword $(CC)) >/dev/null || scripts/install-packages build
	CGO_ENABLED=0 $(GO_BUILD) -o $(BIN)/ ./cmd/roced
	$(MAKE) -C preload OUT='$(abspath $(BIN))' VERSION='$(VERSION)'
	go build -ldflags '$(LINK_FLAGS) $(GO_LDFLAGS) $(ON_FLOOR)' -o $(BIN)/ ./cmd/rocectl

demo: ## Move data between the two hosts of a lab; needs only Go
	CGO_ENABLED=0 $(GO_BUILD) -o build/demo/ ./cmd/roced ./cmd/rocectl
	build/demo/rocectl demo

test: test-setup ## Run the tests, as root, after installing the Debian packages that are missing
	@go list -export -deps -test ./... >/dev/null # compiles on every core
	$(GO_TEST) ./...

soak: ## Run the long tests, every fuzz target, and the tests under the race detector; soak-PART runs one part
	$(MAKE) --keep-going -j1 $(SOAK_PARTS)

bench: lab-setup ## Measure roced beside TCP, raw AF_XDP and kernel rxe; takes BENCHFLAGS
	@scripts/install-packages test
	scripts/as-root go run ./tests/bench $(BENCHFLAGS)

lint: lint-go vet lint-c check-generated check-arm64 ## Run the static checks

generate: ## Compile the XDP classifier, and write the C headers that come from Go declarations
	@scripts/install-packages generate
	go generate ./...

install: stage ## Install in PREFIX, or under DESTDIR
	scripts/install add $(STAGE) '$(DESTDIR)'

uninstall: stage ## Undo make install; the configuration and the user stay
	scripts/install remove $(STAGE) '$(DESTDIR)'

package: ## Build a .deb and an .rpm for ARCH (amd64 or arm64) into dist/
	@scripts/install-packages build $(if $(CROSS_CC),cross-$(ARCH))
	GOARCH=$(ARCH) CGO_ENABLED=1 $(MAKE) --always-make build LINK_FLAGS=-s BIN=$(PACKAGE)/bin $(if $(CROSS_CC),CC=$(CROSS_CC))
	scripts/stage $(PACKAGE)/bin /usr $(PACKAGE)/root
	cp -R deploy/scripts $(PACKAGE)/root/
	mkdir -p $(DIST)
	cd $(PACKAGE)/root && GLIBC=$$('$(CURDIR)'/scripts/glibc-needed usr/bin/* usr/lib/roced/*.so) && for format in deb rpm; do \
		GLIBC=$$GLIBC VERSION=$(VERSION) ARCH=$(ARCH) '$(CURDIR)'/$(NFPM) package -f '$(CURDIR)/deploy/nfpm.yaml' -p $$format -t '$(abspath $(DIST))' || exit; \
	done

image: ## Build an OCI image for ARCH into dist/, with no registry and no daemon
	@scripts/install-packages build image $(if $(CROSS_CC),cross-$(ARCH))
	GOARCH=$(ARCH) CGO_ENABLED=0 go build -ldflags '-s $(GO_LDFLAGS)' -o $(IMAGE)/usr/bin/ ./cmd/roced ./cmd/rocectl
	GOARCH=$(ARCH) CGO_ENABLED=0 go build -C deploy/device-plugin -ldflags -s -o '$(abspath $(IMAGE))/usr/bin/roced-device-plugin'
	$(MAKE) -C preload OUT='$(abspath $(IMAGE))/lib' VERSION='$(VERSION)' $(if $(CROSS_CC),CC=$(CROSS_CC))
	install -D -m 644 -t $(IMAGE)/usr/lib/roced $(IMAGE)/lib/*.so deploy/ld.so.preload
	install -D -m 644 -t $(IMAGE)/usr/share/doc/roced LICENSE
	chmod -R a+rX $(IMAGE)/usr
	mkdir -p $(DIST)
	scripts/image $(IMAGE)/usr /usr $(IMAGE_NAME) $(DIST)/roced-image-$(ARCH).tar --architecture $(ARCH) \
		--config.cmd /usr/bin/roced --config.label org.opencontainers.image.version=$(VERSION)

clean: ## Remove what was built
	rm -rf bin build dist 2>/dev/null || scripts/as-root rm -rf bin build dist

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "%-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

stage: build
	scripts/stage $(BIN) '$(PREFIX)' $(STAGE)

lab-setup:
	@mkdir -p build # before the tests make it as root
	@scripts/install-packages build lab
	@go mod download
	@apt-cache show linux-image-6.12-amd64 >/dev/null 2>&1 || scripts/as-root apt-get -qq update
	@scripts/as-root tests/tools/rxe-vm -p >/dev/null
	@scripts/as-root tests/tools/nic-vm -p >/dev/null

test-setup:
	@scripts/install-packages build lab test
	@command -v promtool >/dev/null || scripts/unpack prometheus promtool build/tools
	@scripts/unpack 'linux-headers-.*-common' ibta_vol1_c12.h build/tools
	@scripts/as-root $(NFPM) --version >/dev/null
	@$(MAKE) --no-print-directory lab-setup

$(SOAK_PARTS): test-setup

soak-simulation:
	$(SOAK_TEST) ./dataplane/...

soak-reliability:
	$(SOAK_TEST) -skip '^TestSoakEndurance$$' ./tests/reliability

soak-endurance:
	$(GO_TEST) -tags soak -timeout 0 -run '^TestSoakEndurance$$' ./tests/reliability -length $(ENDURANCE)

soak-stock:
	$(SOAK_TEST) ./tests/stock

soak-containers:
	@scripts/install-packages image containers
	@go -C deploy/device-plugin mod download # the tests build the image where there is no network
	$(SOAK_TEST) -run '^TestSoakContainers' ./tests/install

soak-arm64:
	@scripts/install-packages cross-arm64 arm64-guest
	$(SOAK_TEST) -run '^TestSoakArm64' ./tests/install ./tests/conformance

soak-rest:
	$(SOAK_TEST) -skip '^TestSoak(Containers|Arm64)' $(call except,-tags soak,./...,./dataplane/... ./tests/reliability ./tests/stock)

soak-fuzz:
	scripts/as-root scripts/fuzz $(FUZZTIME)

soak-race-dataplane:
	$(RACE_TEST) ./dataplane/...

soak-race-units:
	$(RACE_TEST) $(call except,,./...,./dataplane/... ./tests/...)

soak-race-stock:
	$(RACE_TEST) ./tests/stock

soak-race-reliability:
	$(RACE_TEST) ./tests/reliability

soak-race-rest:
	$(RACE_TEST) $(call except,,./tests/...,./tests/stock ./tests/reliability)

lint-go:
	$(GOLANGCI_LINT) run --allow-parallel-runners

vet:
	go vet -tags soak ./...
	go vet -C deploy/device-plugin ./...

lint-c:
	@scripts/install-packages build lint
	$(MAKE) -C preload tidy

check-generated:
	@scripts/install-packages generate
	scripts/check-generated

check-arm64:
	@scripts/install-packages build cross-arm64
	GOARCH=arm64 CGO_ENABLED=0 go build ./cmd/...
	$(MAKE) -C preload CC=aarch64-linux-gnu-gcc CFLAGS=-O0 OUT='$(CURDIR)/build/check-arm64'
