package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/version"
)

func judge(h *host) []Finding {
	r := new(report)
	h.checkConfig(r)
	h.checkDaemon(r)
	// Where it can use sockets, roced asks nothing of the kernel or of its privileges.
	r.lenient = !slices.ContainsFunc(h.interfaces, netdev.needsXDP)
	h.checkKernel(r)
	if h.daemonErr != nil { // a daemon that runs has privileges of its own
		h.checkPrivileges(r)
		h.checkLockedMemory(r)
	}
	r.lenient = false
	h.checkPort(r)
	h.checkLibraries(r)
	if len(h.interfaces) == 0 {
		r.add(Failure, "interface", "give this host or container an Ethernet interface", "there is no Ethernet interface")
	}
	for _, dev := range h.interfaces {
		r.netdev, r.lenient = dev.Interface, h.guessed
		dev.check(r, len(h.portUsers) > 0)
	}
	return r.findings
}

func (h *host) checkConfig(r *report) {
	switch {
	case errors.Is(h.configErr, fs.ErrPermission):
		r.add(Warning, "config", "run rocectl doctor as root", "%v", h.configErr)
	case h.configErr != nil:
		r.add(Failure, "config", "correct it; roced --check reads it again", "%v", h.configErr)
	case h.guessed:
		r.add(Warning, "config", "set interface in /etc/roced/roced.yaml, or start roced with --interface", "no interface is configured, so all are examined")
	}
}

func (h *host) checkDaemon(r *report) {
	switch {
	case errors.Is(h.daemonErr, admin.ErrNotRunning):
		r.add(Warning, "daemon", "systemctl start roced; for one that runs elsewhere, set ROCED_RUN_DIR", "roced is not running")
	case errors.Is(h.daemonErr, fs.ErrPermission):
		r.add(Failure, "daemon", "usermod -aG roced USER (or the group that roced's group setting names), then log in again", "this user may not use roced")
	case h.daemonErr != nil:
		r.add(Failure, "daemon", "read journalctl -u roced, then systemctl restart roced", "roced does not answer: %v", h.daemonErr)
	case h.daemon.Version != version.String():
		r.add(Warning, "daemon", "install both from one build, then systemctl restart roced", "roced is %s, but rocectl is %s", h.daemon.Version, version.String())
	default:
		r.ok("daemon", "roced %s runs as process %d", h.daemon.Version, h.daemon.PID)
	}
}

// olderThan compares a release such as "6.1.0-18-amd64" with a version.
func olderThan(release string, major, minor int) bool {
	have := make([]int, 2)
	_, err := fmt.Sscanf(release, "%d.%d", &have[0], &have[1])
	return err == nil && slices.Compare(have, []int{major, minor}) < 0
}

const withoutXDP = "start roced with --xdp-mode off"

func (h *host) checkKernel(r *report) {
	switch {
	case olderThan(h.release, 5, 18):
		r.add(Failure, "kernel", "use Linux 6.12 or later, or "+withoutXDP, "Linux %s is too old for the XDP program, which needs 5.18", h.release)
	case olderThan(h.release, 6, 6):
		r.add(Warning, "kernel", "use Linux 6.12 or later", "Linux %s has no multi-buffer AF_XDP, which RoCE MTU 4096 and whole trains need", h.release)
	case olderThan(h.release, 6, 11):
		r.add(Warning, "kernel", "use Linux 6.12 or later if you need it", "Linux %s has no PROCMAP_QUERY, so on-demand paging is off", h.release)
	default:
		r.ok("kernel", "Linux %s", h.release)
	}
	switch {
	case h.xdpSocketErr != nil && !errors.Is(h.xdpSocketErr, unix.EPERM):
		r.add(Failure, "af_xdp", "use a kernel built with CONFIG_XDP_SOCKETS and a sandbox that allows AF_XDP, or "+withoutXDP, "no AF_XDP socket can be made: %v", h.xdpSocketErr)
	case h.classifierErr != nil:
		r.add(Failure, "af_xdp", "use a kernel built with CONFIG_BPF_SYSCALL and a sandbox that allows bpf(), or "+withoutXDP, "the XDP program does not load: %v", h.classifierErr)
	case h.xdpSocketErr == nil && len(h.missingXDPCaps()) == 0:
		r.ok("af_xdp", "AF_XDP sockets work, and the XDP program loads")
	}
}

// missingXDPCaps leaves out the capabilities that roced can do without.
func (h *host) missingXDPCaps() []string {
	return slices.DeleteFunc(slices.Clone(h.missingCaps), func(name string) bool { return name == capIPCLock || name == capSysNice })
}

func (h *host) checkPrivileges(r *report) {
	const remedy = "start roced through its systemd unit or as root; in a container, add the capabilities"
	switch missing := h.missingXDPCaps(); {
	case len(missing) > 0:
		r.add(Warning, "privileges", remedy+"; or "+withoutXDP, "a roced started by this user would lack %s, and could not use XDP", strings.Join(missing, ", "))
	case slices.Contains(h.missingCaps, capSysNice):
		r.add(Warning, "privileges", remedy, "without %s, workers wait behind programs that spin", capSysNice)
	default:
		r.ok("privileges", "this user can start roced with XDP")
	}
}

// lockedMemory is a little more than the packet memory of a link: its queues
// share the receive buffers, down to a floor, and each has transmit buffers.
func lockedMemory(queues int) uint64 {
	const receiveInAll, receiveLeast, receiveMost, transmit = 16 << 20, 2 << 20, 8 << 20, 5 << 18
	return uint64(min(max(receiveInAll, queues*receiveLeast), queues*receiveMost) + queues*transmit)
}

func (h *host) checkLockedMemory(r *report) {
	var need uint64
	for _, dev := range h.interfaces {
		if dev.wantsXDP() {
			need += lockedMemory(dev.queues)
		}
	}
	switch {
	case !slices.Contains(h.missingCaps, capIPCLock):
		r.ok("memlock", "%s lifts the limit on locked memory", capIPCLock)
	case h.lockedMemoryLimit >= need:
		r.ok("memlock", "the limit on locked memory allows the %s that AF_XDP needs", text.Bytes(need))
	default:
		remedy := fmt.Sprintf("start roced through its systemd unit, give it %s, or run ulimit -l %d first", capIPCLock, need>>10)
		r.add(Warning, "memlock", remedy, "this user may lock %s, and AF_XDP needs about %s", text.Bytes(h.lockedMemoryLimit), text.Bytes(need))
	}
}

func (h *host) checkPort(r *report) {
	const remedy = "find its owner with ss -ulpn 'sport = 4791'; if that shows no process it is kernel rxe: rdma link delete NAME, then modprobe -r rdma_rxe"
	needed := slices.ContainsFunc(h.interfaces, func(dev netdev) bool { return dev.XDPMode == "off" && !dev.serving() })
	switch users := strings.Join(h.portUsers, ", "); {
	case users == "":
		r.ok("port", "no socket is bound to UDP 4791")
	case needed:
		r.add(Failure, "port", remedy, "UDP 4791 is taken on %s, and --xdp-mode off needs it", users)
	case slices.ContainsFunc(h.interfaces, netdev.serving):
		r.ok("port", "UDP 4791 is bound on %s, and roced serves", users)
	default:
		r.add(Warning, "port", remedy, "UDP 4791 is taken on %s; roced would take that socket's packets away", users)
	}
}

func (h *host) checkLibraries(r *report) {
	// These errors end in their remedy.
	for _, err := range []error{h.providerErr, h.preloadErr} {
		if err != nil {
			cause, remedy, _ := strings.Cut(err.Error(), "; ")
			r.add(Warning, "providers", cmp.Or(remedy, "install the roced package"), "%s, which only rocectl run needs", cause)
		}
	}
	if h.providerErr == nil && h.preloadErr == nil {
		r.ok("providers", "rocectl run has libibverbs's rxe provider and %s", h.preload)
	}
}
