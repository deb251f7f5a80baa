package sysfs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/roced/roced/internal/abi"
)

// Firmware is the version that the rxe provider makes of a device's zero.
const Firmware = "0.0.0"

const gidType = "RoCE v2"

// Device is one verbs device in a Tree. One goroutine at a time uses it.
type Device struct {
	Tree         *Tree
	Number       int // the N of uverbsN
	Name, Netdev string
	GUID         uint64

	fixed    fileSet // those that no port changes
	entrance []string
	files    fileSet // as last written
	counts   map[string]uint64
}

// Port is the part of a device that changes.
type Port struct {
	Active       bool
	Rate         string
	Capabilities uint32
	GIDTableLen  int
	GIDs         []abi.GID // the entries in use
}

// Node is the name of the device's node in /dev/infiniband.
func (d *Device) Node() string { return fmt.Sprint("uverbs", d.Number) }

func (d *Device) directory() string      { return "devices/virtual/infiniband/" + d.Name }
func (d *Device) verbsDirectory() string { return "devices/virtual/infiniband_verbs/" + d.Node() }

// Remove takes the device out of the tree.
func (d *Device) Remove() error {
	if d.Tree == nil {
		return nil
	}
	var errs []error
	for _, name := range append(d.entrance, d.verbsDirectory(), d.directory()) {
		errs = append(errs, os.RemoveAll(filepath.Join(d.Tree.root, name)))
	}
	return errors.Join(errs...)
}

// Publish writes the files that have changed.
func (d *Device) Publish(port Port) error {
	if d.Tree == nil {
		return nil
	}
	if d.fixed == nil {
		d.describe()
	}
	files := d.describePort(port)
	maps.Copy(files, d.fixed)
	// The names by which programs find the device come last, when all is there.
	names := slices.DeleteFunc(slices.Collect(maps.Keys(files)), func(name string) bool { return slices.Contains(d.entrance, name) })
	for _, name := range append(names, d.entrance...) {
		if old, written := d.files[name]; written && old == files[name] {
			continue
		}
		if err := d.Tree.write(name, files[name], d.Node()); err != nil {
			return fmt.Errorf("writing the device tree: %w", err)
		}
	}
	d.files = files
	return nil
}

func (d *Device) describe() {
	device, verbs := d.directory(), d.verbsDirectory()
	guid := hexGroups(binary.BigEndian.AppendUint64(nil, d.GUID))
	files := fileSet{
		verbs + "/ibdev":       {text: d.Name},
		verbs + "/abi_version": {text: "2"},
		verbs + "/dev":         {text: deviceNumber},
		verbs + "/uevent":      {text: nodeEvent(d.Node())},

		device + "/node_type":      {text: "1: CA"},
		device + "/node_guid":      {text: guid},
		device + "/sys_image_guid": {text: guid},
		device + "/node_desc":      {text: "roced"},
		device + "/hca_type":       {text: "roced"},
		device + "/hw_rev":         {text: "0"},
		device + "/fw_ver":         {text: Firmware},
		device + "/parent":         {text: d.Netdev},
		device + "/uevent":         {text: "NAME=" + d.Name},

		// This is not the NIC's own directory, whose PCI IDs would attract that NIC's provider.
		device + "/device/net/" + d.Netdev: {target: "/sys/class/net/" + d.Netdev},
		device + "/device/numa_node":       {text: "-1"},
	}
	files.link(device+"/subsystem", "class/infiniband")
	files.link(verbs+"/subsystem", "class/infiniband_verbs")
	files.link(verbs+"/device", device+"/device")

	nic := "devices/virtual/net/" + d.Netdev + "/device"
	if place, err := filepath.EvalSymlinks("/sys/class/net/" + d.Netdev + "/device"); err == nil {
		nic = strings.TrimPrefix(place, "/sys/")
		for _, name := range []string{"numa_node", "local_cpus", "local_cpulist"} {
			if text, err := os.ReadFile(filepath.Join(place, name)); err == nil {
				files[device+"/device/"+name] = entry{text: strings.TrimSpace(string(text))}
			}
		}
	}
	node := "dev/infiniband/" + d.Node()
	files[node], d.entrance = deviceNode, []string{node}
	for _, parent := range []string{device + "/device", nic, "class"} {
		byName, byNode := parent+"/infiniband/"+d.Name, parent+"/infiniband_verbs/"+d.Node()
		files.link(byName, device)
		files.link(byNode, verbs)
		d.entrance = append(d.entrance, byName, byNode)
	}
	d.fixed = files
}

func (d *Device) describePort(port Port) fileSet {
	state, physical := "1: DOWN", "3: Disabled"
	if port.Active {
		state, physical = "4: ACTIVE", "5: LinkUp"
	}
	dir := d.directory() + "/ports/1/"
	files := fileSet{
		dir + "state":          {text: state},
		dir + "phys_state":     {text: physical},
		dir + "link_layer":     {text: "Ethernet"},
		dir + "rate":           {text: port.Rate},
		dir + "cap_mask":       {text: fmt.Sprintf("0x%08x", port.Capabilities)},
		dir + "lid":            {text: "0x0"},
		dir + "lid_mask_count": {text: "0"},
		dir + "sm_lid":         {text: "0x0"},
		dir + "sm_sl":          {text: "0"},
		dir + "pkeys/0":        {text: "0xffff"},
	}
	setGID := func(index int, gid, kind, netdev entry) {
		files[fmt.Sprint(dir, "gids/", index)] = gid
		files[fmt.Sprint(dir, "gid_attrs/types/", index)] = kind
		files[fmt.Sprint(dir, "gid_attrs/ndevs/", index)] = netdev
	}
	for i := range port.GIDTableLen {
		setGID(i, entry{same: unusedGID}, entry{same: unusedType}, entry{same: unusedNetdev})
	}
	for _, gid := range port.GIDs {
		raw := gid.Addr.As16()
		setGID(gid.Index, entry{text: hexGroups(raw[:])}, entry{text: gidType}, entry{text: gid.Netdev})
	}
	return files
}

// hexGroups writes GUIDs and GIDs as sysfs does.
func hexGroups(b []byte) string {
	var groups []string
	for pair := range slices.Chunk(b, 2) {
		groups = append(groups, fmt.Sprintf("%x", pair))
	}
	return strings.Join(groups, ":")
}
