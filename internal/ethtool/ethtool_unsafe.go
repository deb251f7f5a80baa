// Package ethtool asks a driver about its interface. Unlike /sys, which may show
// another network namespace, it goes by the namespace of a socket.
package ethtool

import (
	"math"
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

// RXQueues returns how many receive queues are in use now.
func (i Interface) RXQueues() int {
	channels := struct { // struct ethtool_channels
		command            uint32
		_                  [4]uint32
		rx, _, _, combined uint32
	}{command: unix.ETHTOOL_GCHANNELS}
	ask(i, &channels)
	return int(channels.rx + channels.combined)
}

// CutsInSoftware reports whether the interface is known to leave UDP segmentation to the kernel.
func (i Interface) CutsInSoftware() bool {
	const (
		featureSet  = 4 // ETH_SS_FEATURES
		maxFeatures = 256
		nameWords   = 32 / 4
		blockWords  = 4
		active      = 2
	)
	// The kernel writes every name, whatever room it is told of.
	count := [...]uint32{unix.ETHTOOL_GSSET_INFO, 0, 1 << featureSet, 0, 0}
	if !ask(i, &count) || count[4] > maxFeatures {
		return false
	}
	names := [3 + maxFeatures*nameWords]uint32{unix.ETHTOOL_GSTRINGS, featureSet, count[4]}
	states := [2 + maxFeatures/32*blockWords]uint32{unix.ETHTOOL_GFEATURES, maxFeatures / 32}
	if !ask(i, &names) || !ask(i, &states) {
		return false
	}
	for n := range count[4] {
		if unix.BytePtrToString((*byte)(unsafe.Pointer(&names[3+n*nameWords]))) == "tx-udp-segmentation" {
			return states[2+n/32*blockWords+active]&(1<<(n%32)) == 0
		}
	}
	return false
}
