version: "2"

run:
  build-tags: [soak]
  timeout: 10m

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocritic
    - intrange
    - misspell
    - nilerr
    - nolintlint
    - reassign
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign

  settings:
    errcheck:
      exclude-functions:
        - golang.org/x/sys/unix.Close
        - golang.org/x/sys/unix.Munmap
    nolintlint:
      require-explanation: true
      require-specific: true
    misspell:
      ignore-rules: [ect] # ECN-capable transport
    revive:
      rules:
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,testing.TB,*admin.Client"}]
        - name: error-return
        - name: error-strings
        - name: exported
        - name: file-length-limit
          arguments: [{max: 500}]
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: superfluous-else
        - name: time-naming
        - name: unreachable-code
        - name: var-declaration
        - name: var-naming
          arguments: [[QPS], []] # QPs is a plural

    # The import table of docs/architecture.md. A rule names the packages of
    # this module that a folder may import; tests may import any.
    depguard:
      rules:
        leaves:
          files:
            - "${base-path}/internal/wire/**"
            - "${base-path}/internal/version/**"
            - "${base-path}/controlplane/internal/nldev/**"
            - "${base-path}/dataplane/internal/fifo/**"
            - "${base-path}/dataplane/internal/ids/**"
            - "${base-path}/dataplane/internal/idle/**"
            - "${base-path}/internal/ethtool/**"
            - "${base-path}/internal/cause/**"
            - "${base-path}/internal/trace/**"
            - "${base-path}/internal/priority/**"
            - "!$test"
          list-mode: lax
          deny: &module
            - {pkg: github.com/roced/roced, desc: the import table in docs/architecture.md does not allow it}
        types:
          files:
            - "${base-path}/internal/rdma/**"
            - "${base-path}/internal/abi/**"
            - "${base-path}/internal/fault/**"
            - "${base-path}/internal/nic/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/internal/cause
        ipc:
          files:
            - "${base-path}/internal/ipc/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/cause
            - github.com/roced/roced/internal/version
        netwatch:
          files:
            - "${base-path}/controlplane/internal/netwatch/**"
            - "${base-path}/internal/linkmode/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/ethtool
            - github.com/roced/roced/internal/wire
        bpf:
          files:
            - "${base-path}/bpf/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/internal/rdma
        memory:
          files:
            - "${base-path}/dataplane/internal/memory/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/dataplane/internal/ids
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/internal/cause
        congestion:
          files:
            - "${base-path}/dataplane/internal/congestion/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/wire
        transport:
          files:
            - "${base-path}/dataplane/internal/transport/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/trace
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/dataplane/internal/fifo
            - github.com/roced/roced/dataplane/internal/memory
            - github.com/roced/roced/dataplane/internal/congestion
            - github.com/roced/roced/internal/fault
            - github.com/roced/roced/internal/cause
        port:
          files:
            - "${base-path}/dataplane/internal/port/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/bpf
            - github.com/roced/roced/internal/ethtool
            - github.com/roced/roced/internal/linkmode
        engine:
          files:
            - "${base-path}/dataplane/internal/engine/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/dataplane/internal/ids
            - github.com/roced/roced/dataplane/internal/fifo
            - github.com/roced/roced/dataplane/internal/memory
            - github.com/roced/roced/dataplane/internal/port
            - github.com/roced/roced/dataplane/internal/transport
            - github.com/roced/roced/internal/fault
        worker:
          files:
            - "${base-path}/dataplane/internal/worker/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/dataplane/internal/engine
            - github.com/roced/roced/dataplane/internal/idle
            - github.com/roced/roced/dataplane/internal/transport
            - github.com/roced/roced/dataplane/internal/ids
            - github.com/roced/roced/dataplane/internal/port
        dataplane:
          files:
            - "${base-path}/dataplane/*.go"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/trace
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/dataplane/internal
            - github.com/roced/roced/internal/fault
            - github.com/roced/roced/internal/cause
            - github.com/roced/roced/internal/linkmode
        cm:
          files:
            - "${base-path}/controlplane/internal/cm/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/wire
        settings:
          files:
            - "${base-path}/internal/settings/**"
            - "${base-path}/internal/admin/**"
            - "${base-path}/controlplane/internal/sysfs/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/trace
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/fault
            - github.com/roced/roced/internal/cause
        config:
          files:
            - "${base-path}/internal/config/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/settings
        quota:
          files:
            - "${base-path}/controlplane/internal/quota/**"
            - "${base-path}/controlplane/internal/offload/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/controlplane/internal/nldev
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/settings
        session:
          files:
            - "${base-path}/controlplane/internal/session/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/ipc
            - github.com/roced/roced/controlplane/internal/quota
            - github.com/roced/roced/internal/cause
            - github.com/roced/roced/internal/version
        uverbs:
          files:
            - "${base-path}/controlplane/internal/uverbs/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/controlplane/internal/nldev
            - github.com/roced/roced/internal/trace
            - github.com/roced/roced/internal/nic
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/ipc
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/dataplane
            - github.com/roced/roced/controlplane/internal/quota
            - github.com/roced/roced/controlplane/internal/session
            - github.com/roced/roced/controlplane/internal/sysfs
            - github.com/roced/roced/internal/fault
            - github.com/roced/roced/internal/cause
        ucm:
          files:
            - "${base-path}/controlplane/internal/ucm/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/trace
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/ipc
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/internal/settings
            - github.com/roced/roced/controlplane/internal/cm
            - github.com/roced/roced/controlplane/internal/session
            - github.com/roced/roced/internal/fault
            - github.com/roced/roced/internal/cause
        adminapi:
          files:
            - "${base-path}/controlplane/internal/adminapi/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/trace
            - github.com/roced/roced/internal/admin
            - github.com/roced/roced/internal/ipc
            - github.com/roced/roced/internal/settings
            - github.com/roced/roced/internal/version
            - github.com/roced/roced/dataplane
            - github.com/roced/roced/internal/fault
            - github.com/roced/roced/internal/cause
        controlplane:
          files:
            - "${base-path}/controlplane/*.go"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/trace
            - github.com/roced/roced/internal/nic
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/internal/admin
            - github.com/roced/roced/internal/settings
            - github.com/roced/roced/internal/version
            - github.com/roced/roced/dataplane
            - github.com/roced/roced/controlplane/internal
            - github.com/roced/roced/internal/fault
            - github.com/roced/roced/internal/cause
            - github.com/roced/roced/internal/linkmode
        backend:
          files:
            - "${base-path}/internal/backend/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/ipc
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/internal/backend
            - github.com/roced/roced/internal/fault
            - github.com/roced/roced/internal/cause
        verbs:
          files:
            - "${base-path}/verbs/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/internal/backend
            - github.com/roced/roced/internal/cause
        embedded:
          files:
            - "${base-path}/embedded/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/verbs
            - github.com/roced/roced/controlplane
            - github.com/roced/roced/internal/backend
            - github.com/roced/roced/internal/settings
            - github.com/roced/roced/internal/fault
            - github.com/roced/roced/internal/admin
        roced:
          files:
            - "${base-path}/cmd/roced/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/controlplane
            - github.com/roced/roced/internal/config
            - github.com/roced/roced/internal/version
            - github.com/roced/roced/internal/priority
        rocectl:
          files:
            - "${base-path}/cmd/rocectl/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/internal/trace
            - github.com/roced/roced/internal/nic
            - github.com/roced/roced/internal/backend/soft
            - github.com/roced/roced/internal/ipc
            - github.com/roced/roced/bpf
            - github.com/roced/roced/verbs
            - github.com/roced/roced/embedded
            - github.com/roced/roced/internal/abi
            - github.com/roced/roced/internal/admin
            - github.com/roced/roced/internal/config
            - github.com/roced/roced/internal/ethtool
            - github.com/roced/roced/internal/rdma
            - github.com/roced/roced/internal/settings
            - github.com/roced/roced/internal/version
            - github.com/roced/roced/internal/wire
            - github.com/roced/roced/cmd/rocectl/internal
            - github.com/roced/roced/internal/fault
            - github.com/roced/roced/internal/cause
            - github.com/roced/roced/internal/linkmode
            - github.com/roced/roced/controlplane
            - github.com/roced/roced/internal/priority
        examples:
          files:
            - "${base-path}/examples/**"
            - "!$test"
          list-mode: lax
          deny: *module
          allow:
            - github.com/roced/roced/verbs
            - github.com/roced/roced/embedded

  exclusions:
    presets: [std-error-handling]
    rules:
      - {path: _amd64\.go$, linters: [unused]} # it cannot see uses in assembly

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/roced/roced]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
