# `make package` runs nfpm in the directory that scripts/stage filled.
name: roced
version: ${VERSION}
version_schema: none
release: "1"
arch: ${ARCH}
platform: linux
section: net
priority: optional
maintainer: The roced project
homepage: https://github.com/roced/roced
license: Apache-2.0
description: |-
  RDMA over ordinary Ethernet, on XDP and AF_XDP
  roced turns a network interface into a RoCEv2 device, with no RDMA NIC and no
  kernel module. Unmodified libibverbs programs run on it through rocectl run.

contents:
  - {src: usr/bin/*, dst: /usr/bin/}
  - {src: usr/lib/roced, dst: /usr/lib/roced, type: tree}
  - {src: usr/lib/systemd/system/*, dst: /usr/lib/systemd/system/}
  - {src: usr/lib/sysusers.d/*, dst: /usr/lib/sysusers.d/}
  - {src: usr/share/doc/roced, dst: /usr/share/doc/roced, type: tree}
  - {src: usr/share/man/man1/*, dst: /usr/share/man/man1/}
  - {src: usr/share/man/man8/*, dst: /usr/share/man/man8/}
  - {src: usr/share/bash-completion/completions/*, dst: /usr/share/bash-completion/completions/}
  - {src: usr/share/fish/vendor_completions.d/*, dst: /usr/share/fish/vendor_completions.d/}
  - {src: usr/share/zsh/site-functions/*, dst: /usr/share/zsh/site-functions/, packager: rpm}
  - {src: usr/share/zsh/site-functions/*, dst: /usr/share/zsh/vendor-completions/, packager: deb}
  - {src: etc/cdi/roced.yaml, dst: /etc/cdi/roced.yaml}
  - {dst: /etc/roced, type: dir}
  - {src: etc/roced/roced.yaml, dst: /etc/roced/roced.yaml, type: config|noreplace}

scripts:
  postinstall: scripts/after-install
  preremove: scripts/before-remove
  postremove: scripts/after-remove

overrides:
  deb:
    depends: ["libc6 (>= ${GLIBC})", "systemd | systemd-sysusers", passwd]
    recommends: [ibverbs-providers, librdmacm1]
  rpm:
    depends: ["glibc >= ${GLIBC}", /usr/bin/systemd-sysusers, shadow-utils]
    recommends: [libibverbs, librdmacm]
