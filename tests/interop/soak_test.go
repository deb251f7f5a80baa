//go:build soak

package interop_test

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func TestSoakKernelRxe(t *testing.T) { testKernelRxe(t, testnet.VM{}, "native", "off") }

func TestSoakNewestKernelRxe(t *testing.T) {
	testKernelRxe(t, testnet.VM{Newest: true}, "native", "generic", "off")
}

// TestSoakKernelClient has the kernel's iSER initiator use a disk that an unmodified tgtd serves on roced.
func TestSoakKernelClient(t *testing.T) {
	const (
		target    = "iqn.2001-04.com.example:disk"
		initiator = "iqn.2001-04.com.example:guest"
		size      = 8 << 20
	)
	root := unpackISCSI(t)
	tools := fmt.Sprintf("export PATH=%s/usr/sbin:%[1]s/sbin:$PATH LD_LIBRARY_PATH=$(echo %[1]s/usr/lib/*-gnu) TGT_IPC_SOCKET=%s/tgtd;", root, testnet.Dir(t))
	disk, before := filepath.Join(testnet.Dir(t), "disk"), make([]byte, size)
	_, _ = rand.Read(before) // never fails
	testnet.Check(t, os.WriteFile(disk, before, 0o644))

	sw := testnet.NewSwitch(t, testnet.Link{})
	n := network{t, sw, sw.AddHost(), sw.AddGuest(testnet.VM{})}
	daemon := n.host.Roced()
	// With its TCP portal on the loopback, only iSER reaches the disk.
	tgtd := n.host.Start(tools, "exec rocectl run -- tgtd --foreground --iscsi portal=127.0.0.1:3261")
	daemon.AwaitListener(tgtd)
	n.host.Run(tools, `until tgtadm --op show --mode system; do sleep .05; done
		admin() { tgtadm --lld iser --tid 1 "$@"; }
		admin --mode target --op new --targetname`, target, `
		admin --mode logicalunit --op new --lun 1 --backing-store`, disk, `
		admin --mode target --op bind --initiator-address ALL
		admin --mode target --op bind --initiator-name`, initiator)

	n.guest.Run(tools, "ping -c 1", n.host.Addr4, "; modprobe -a ib_iser sd_mod",
		"; iscsistart -i", initiator, "-g 1 -t", target, "-a", n.host.Addr4, "-P iface.transport_name=iser",
		"; until [[ -b /dev/sda ]]; do sleep .1; done")
	for _, block := range []string{"4k", "1M"} {
		n.expect(n.guest.Run("dd if=/dev/sda iflag=direct status=none bs="+block, "| sha256sum"), fmt.Sprintf("%x", sha256.Sum256(before)))
	}
	// Short writes travel in their command, and tgtd reads long ones from the guest.
	written := n.guest.Run("head -c", size, `/dev/urandom >/run/data
		dd if=/run/data of=/dev/sda oflag=direct status=none bs=4k count=256
		dd if=/run/data of=/dev/sda oflag=direct status=none bs=1M skip=1 seek=1 conv=fsync
		sha256sum </run/data`)
	after, err := os.ReadFile(disk)
	testnet.Check(t, err)
	n.expect(written, fmt.Sprintf("%x", sha256.Sum256(after)))
	if c := daemon.Counters(); c["sent_bytes"] < 2*size || c["rcvd_bytes"] < size {
		t.Errorf("roced did not carry the data: %v", c)
	}
}

// unpackISCSI returns a folder with Debian's target and initiator. Installed, they would start at every boot.
func unpackISCSI(t *testing.T) string {
	root := testnet.Path(t, "build/iscsi")
	unpack := exec.CommandContext(t.Context(), "bash", "-ec", `
		[[ ! -e $0/ready ]] || exit 0
		mkdir -p "$0"; cd "$0"
		apt-get -qq -o APT::Sandbox::User=root download tgt libaio1 open-iscsi libopeniscsiusr
		for package in *.deb; do dpkg -x "$package" .; done
		touch ready`, root)
	if output, err := unpack.CombinedOutput(); err != nil {
		t.Fatalf("unpacking tgt and open-iscsi: %v\n%s", err, output)
	}
	return root
}
