// Package ethtool asks a driver about its interface. Unlike /sys, which may show
// another network namespace, it goes by the namespace of a socket.
package ethtool

import (
	"math"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Interface is a network interface. Where its driver does not tell, the answers are zero values.
type Interface struct {
	Name string
	// Socket is any socket in the interface's namespace, or 0 for the calling thread's.
	Socket int
}

// ask runs the command at the start of a struct.
func ask[T any](i Interface, command *T) (ok bool) {
	fd := i.Socket
	if fd == 0 {
		var err error
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return false
		}
		defer unix.Close(fd)
	}
	request := struct { // struct ifreq
		name [unix.IFNAMSIZ]byte
		data *T
		_    [16]byte
	}{data: command}
	copy(request.name[:unix.IFNAMSIZ-1], i.Name)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	return errno == 0
}

// Driver returns the driver's name.
func (i Interface) Driver() string {
	info := unix.EthtoolDrvinfo{Cmd: unix.ETHTOOL_GDRVINFO}
	ask(i, &info)
	return unix.ByteSliceToString(info.Driver[:])
}

// Speed is in Mbit/s.
func (i Interface) Speed() int {
	settings := struct { // struct ethtool_cmd
		command uint32
		_       [8]byte
		low     uint16
		_       [14]byte
		high    uint16
		_       [14]byte
	}{command: unix.ETHTOOL_GSET}
	ask(i, &settings)
	if speed := uint32(settings.high)<<16 | uint32(settings.low); speed <= math.MaxInt32 {
		return int(speed)
	}
	return 0
}

// Queues returns how many queues are in use now.
func (i Interface) Queues() (rx, tx int) {
	channels := struct { // struct ethtool_channels
		command             uint32
		_                   [4]uint32
		rx, tx, _, combined uint32
	}{command: unix.ETHTOOL_GCHANNELS}
	ask(i, &channels)
	return int(channels.rx + channels.combined), int(channels.tx + channels.combined)
}

// RXRing returns how many descriptors each receive queue has.
func (i Interface) RXRing() int {
	rings := struct { // struct ethtool_ringparam
		command uint32
		_       [4]uint32
		rx      uint32
		_       [3]uint32
	}{command: unix.ETHTOOL_GRINGPARAM}
	ask(i, &rings)
	return int(rings.rx)
}

const maxFeatures = 256

// features returns the names of the kernel's features in the order of their bits, and which of them are active.
func (i Interface) features() (names []string, active map[string]bool) {
	const (
		featureSet = 4 // ETH_SS_FEATURES
		nameWords  = 32 / 4
		blockWords = 4
		activeWord = 2
	)
	// The kernel writes every name, whatever room it is told of.
	count := [...]uint32{unix.ETHTOOL_GSSET_INFO, 0, 1 << featureSet, 0, 0}
	if !ask(i, &count) || count[4] > maxFeatures {
		return nil, nil
	}
	text := [3 + maxFeatures*nameWords]uint32{unix.ETHTOOL_GSTRINGS, featureSet, count[4]}
	states := [2 + maxFeatures/32*blockWords]uint32{unix.ETHTOOL_GFEATURES, maxFeatures / 32}
	if !ask(i, &text) || !ask(i, &states) {
		return nil, nil
	}
	active = map[string]bool{}
	for n := range count[4] {
		name := unix.BytePtrToString((*byte)(unsafe.Pointer(&text[3+n*nameWords])))
		names, active[name] = append(names, name), states[2+n/32*blockWords+activeWord]&(1<<(n%32)) != 0
	}
	return names, active
}

// CutsInSoftware reports whether the interface is known to leave UDP segmentation to the kernel.
func (i Interface) CutsInSoftware() bool {
	_, active := i.features()
	on, known := active["tx-udp-segmentation"]
	return known && !on
}

// Merging lists the active features by which the NIC joins TCP segments. XDP cannot work beside them.
func (i Interface) Merging() []string {
	_, active := i.features()
	return slices.DeleteFunc([]string{"rx-lro", "rx-gro-hw"}, func(name string) bool { return !active[name] })
}

// TurnOn asks for features by name, and reports whether the kernel took the request.
func (i Interface) TurnOn(features []string) bool {
	names, _ := i.features()
	request := struct { // struct ethtool_sfeatures
		command, size uint32
		blocks        [maxFeatures / 32]struct{ valid, requested uint32 }
	}{command: unix.ETHTOOL_SFEATURES, size: uint32(len(names)+31) / 32}
	for n, name := range names {
		if block := &request.blocks[n/32]; slices.Contains(features, name) {
			block.valid |= 1 << (n % 32)
			block.requested = block.valid
		}
	}
	return ask(i, &request)
}
