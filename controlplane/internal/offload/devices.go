package offload

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/nldev"
	"github.com/roced/roced/internal/settings"
)

// Kernel is the kernel's RDMA subsystem, as seen from the network namespace of
// the thread that calls its methods.
type Kernel struct {
	execute func(request) ([][]byte, error)
	sysfs   fs.FS // /sys/class/infiniband
}

// System returns the running kernel.
func System() Kernel { return Kernel{execute, os.DirFS("/sys/class/infiniband")} }

// Port is a port of a kernel RDMA device that is bound to a network interface.
type Port struct {
	Device   string
	Index    uint32 // the device's, which a new device of the same name does not inherit
	GUID     uint64
	Number   uint32
	Driver   string
	Protocol string // "roce", "iw", "ib"; empty for raw packets only
	Netdev   int    // an interface index
	Active   bool
}

// Ports lists the ports. A kernel without RDMA has none.
func (k Kernel) Ports() ([]Port, error) {
	// Without this check, each RDMA netlink socket would have the kernel run modprobe.
	if _, err := fs.Stat(k.sysfs, "."); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	devices, err := k.execute(request{command: nl.RDMA_NLDEV_CMD_GET, dump: true})
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("listing the kernel's RDMA devices: %w", err)
	}
	var all []Port
	for _, m := range devices {
		device := nldev.Parse(m)
		ports, err := k.devicePorts(device)
		if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENODEV) {
			continue // it went away after the listing
		}
		if err != nil {
			return nil, fmt.Errorf("querying RDMA device %s: %w", device.Text(nl.RDMA_NLDEV_ATTR_DEV_NAME), err)
		}
		all = append(all, ports...)
	}
	return all, nil
}

func (k Kernel) devicePorts(device nldev.Attrs) ([]Port, error) {
	p := Port{
		Device:   device.Text(nl.RDMA_NLDEV_ATTR_DEV_NAME),
		Index:    uint32(device.Uint(nl.RDMA_NLDEV_ATTR_DEV_INDEX)),
		GUID:     device.Uint(nl.RDMA_NLDEV_ATTR_NODE_GUID),
		Protocol: device.Text(nldev.Protocol),
		Driver:   settings.KernelDrivers[0],
	}
	// ENOENT means that programs cannot open the device, so its driver does not matter.
	chardev, err := k.execute(request{command: nldev.CmdGetChardev, device: &p.Index})
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, err
	}
	for _, m := range chardev {
		p.Driver = nameOf(settings.KernelDrivers, nldev.Parse(m).Uint(nldev.DriverID))
	}
	messages, err := k.execute(request{command: nldev.CmdPortGet, dump: true, device: &p.Index})
	if err != nil {
		return nil, err
	}
	const portActive = 4
	var ports []Port
	for _, m := range messages {
		a := nldev.Parse(m)
		p.Number = uint32(a.Uint(nl.RDMA_NLDEV_ATTR_PORT_INDEX))
		p.Active = a.Uint(nl.RDMA_NLDEV_ATTR_PORT_STATE) == portActive
		// The kernel names the interface only if it is in our namespace.
		p.Netdev = int(a.Uint(nldev.NetdevIndex))
		if p.Netdev != 0 {
			ports = append(ports, p)
		}
	}
	return ports, nil
}

// GID is a RoCEv2 entry of a port's GID table.
type GID struct {
	Index  int
	Addr   netip.Addr
	Netdev string
}

// GIDs reads p's RoCEv2 GIDs from sysfs, since netlink has none.
func (k Kernel) GIDs(p Port) []GID {
	read := func(dir string, index int) string {
		b, _ := fs.ReadFile(k.sysfs, fmt.Sprintf("%s/ports/%d/%s/%d", p.Device, p.Number, dir, index))
		return strings.TrimSpace(string(b))
	}
	// The kernel fills the lowest free entry, so a long gap is the end of a
	// table that may have a thousand. Reading an empty entry's type fails.
	const longGap = 64
	var gids []GID
	for index, last := 0, 0; index-last < longGap; index++ {
		version := read("gid_attrs/types", index)
		if version != "" {
			last = index
		}
		if version != "RoCE v2" {
			continue
		}
		if addr, err := netip.ParseAddr(read("gids", index)); err == nil {
			gids = append(gids, GID{index, addr.Unmap(), read("gid_attrs/ndevs", index)})
		}
	}
	return gids
}

// Counters returns p's hardware counters under the vendor's names.
func (k Kernel) Counters(p Port) (map[string]uint64, error) {
	messages, err := k.execute(request{command: nl.RDMA_NLDEV_CMD_STAT_GET, device: &p.Index, port: p.Number})
	// These two are how the kernel says that the driver has no counters.
	if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EOPNOTSUPP) {
		return nil, fmt.Errorf("reading the counters of %s: %w", p.Device, err)
	}
	counters := map[string]uint64{}
	for _, e := range nldev.Entries(messages, nl.RDMA_NLDEV_ATTR_STAT_HWCOUNTERS) {
		counters[e.Text(nl.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME)] = e.Uint(nl.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE)
	}
	return counters, nil
}

// nameOf returns the name of an enum's value, or its number.
func nameOf(names []string, value uint64) string {
	if value < uint64(len(names)) && names[value] != "" {
		return names[value]
	}
	return fmt.Sprint(value)
}
