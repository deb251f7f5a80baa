package install

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

const release = "9.8.7"

func buildPackages(t *testing.T, h *testnet.Host) (deb, rpm string) {
	dist := testnet.Dir(t)
	h.Run("make -s -C", testnet.Quote(testnet.Path(t, ".")), "package VERSION="+release, "DIST="+dist, "PACKAGE="+testnet.Dir(t))
	return dist + "/roced_*.deb", dist + "/roced-*.rpm"
}

func TestPackages(t *testing.T) {
	t.Parallel()
	h := testnet.NewHost(t)
	deb, rpm := buildPackages(t, h)
	root := testnet.Dir(t)
	h.Run("dpkg-deb -x", deb, root)

	t.Run("contents", func(t *testing.T) {
		h := h.In(t)
		for _, listing := range []string{h.Run("cd", root, "; find . -type f"), h.Run("rpm -qlp", rpm)} {
			matches(t, listing, `/usr/bin/roced$`, `/usr/bin/rocectl$`, `/usr/lib/roced/libroced-preload.so$`, `/usr/lib/roced/libroced-heap.so$`,
				`/usr/lib/systemd/system/roced.service$`, `/usr/lib/sysusers.d/roced.conf$`, `/etc/roced/roced.yaml$`,
				`/etc/cdi/roced.yaml$`, `/usr/lib/roced/ld.so.preload$`,
				`/man8/roced.8.gz$`, `/man1/rocectl-qp-show.1.gz$`, `/doc/roced/LICENSE$`,
				`/bash-completion/completions/rocectl$`, `/zsh/.*/_rocectl$`, `/fish/.*/roced.fish$`)
		}
		matches(t, h.Run("rpm -qcp", rpm, "; rpm -qp --scripts", rpm), `^/etc/roced/roced.yaml$`, `systemd-sysusers`)
		matches(t, h.Run(root+"/usr/bin/roced --version;", root+"/usr/bin/rocectl --version"), `^roced version `+release+`$`, `^rocectl version `+release+`$`)
		matches(t, h.Run("cd", root+"/usr/share/man; man -l man8/roced.8.gz man1/rocectl-capture.1.gz"), `--xdp-mode`, `--snaplen`)
		matches(t, h.Run(root+"/usr/bin/roced --check --interface eth0 --config", root+"/etc/roced/roced.yaml"), `eth0`)
	})
	t.Run("glibc", func(t *testing.T) {
		needed := glibcNeeded(t, root+"/usr/bin/roced", root+"/usr/bin/rocectl", root+"/usr/lib/roced/libroced-preload.so", root+"/usr/lib/roced/libroced-heap.so")
		matches(t, h.In(t).Run("dpkg-deb -f", deb, "Depends; rpm -qRp", rpm), fmt.Sprintf(`^libc6 \(>= 2\.%d\)`, needed), fmt.Sprintf(`^glibc >= 2\.%d$`, needed))
	})
	// Debian's files are in no database of rpm's, so it cannot check the dependencies.
	t.Run("rpm", func(t *testing.T) {
		matches(t, h.In(t).Run(sandbox(t, "", `export PATH=/usr/sbin:/usr/bin; unset ROCED_RUN_DIR
			rpm --install --nodeps `+rpm+`
			rpm --verify --nodeps roced
			getent passwd roced
			rocectl lab -- sh -c 'echo $LD_PRELOAD; ibv_devinfo'
			rpm --erase roced
			getent passwd roced || ls -d /usr/bin/roce* /usr/lib/roced /etc/roced 2>/dev/null | grep . || echo nothing is left`)),
			`^roced:`, `^/usr/lib/roced/libroced-preload.so$`, `PORT_ACTIVE`, `^nothing is left$`)
	})
	t.Run("exposure", func(t *testing.T) {
		report := h.In(t).Run("systemd-analyze security --offline=true", root+"/usr/lib/systemd/system/roced.service")
		if number(t, report, `exposure level for roced.service: ([\d.]+)`) > 3 {
			t.Errorf("the exposure is above 3.0:\n%s", report)
		}
	})
	t.Run("demo", func(t *testing.T) { checkDemo(t, root+"/usr/bin/rocectl") })
}

func TestMakeInstall(t *testing.T) {
	t.Parallel()
	h, dest := testnet.NewHost(t), testnet.Dir(t)
	bin := testnet.Dir(t)
	run := func(target string) {
		h.Run("make -s -C", testnet.Quote(testnet.Path(t, ".")), target, "VERSION="+release, "PREFIX=/opt/rdma DESTDIR="+dest, "LINK_FLAGS=-s BIN="+bin, "STAGE="+testnet.Dir(t))
	}
	config := filepath.Join(dest, "etc/roced/roced.yaml")
	testnet.Check(t, os.MkdirAll(filepath.Dir(config), 0o755))
	testnet.Check(t, os.WriteFile(config, []byte("interface: mine\n"), 0o644))

	run("install")
	matches(t, h.Run("cat", config, dest+"/opt/rdma/lib/systemd/system/roced.service"), `^interface: mine$`, `^ExecStart=/opt/rdma/bin/roced$`)
	doctor, _ := h.Try(dest + "/opt/rdma/bin/rocectl doctor")
	matches(t, doctor, `^ok +providers .*/opt/rdma/lib/roced/libroced-preload.so`)

	run("uninstall")
	if left := strings.TrimSpace(h.Run("find", dest, "-type f")); left != config {
		t.Errorf("only the configuration should stay, but these did:\n%s", left)
	}
}
