GO ?= go

.PHONY: build test lint generate

build:
	CGO_ENABLED=0 $(GO) build -o bin/ ./cmd/roced
	$(GO) build -o bin/ ./cmd/rocectl

test:
	$(GO) test -p 1 ./...

lint:
	golangci-lint run

generate:
	$(GO) generate ./...
