package netwatch

import (
	"math"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ethtool runs the command at the start of a struct. It is used in place of
// /sys, which may show another network namespace.
func (h *Host) ethtool(i *Interface, command unsafe.Pointer) (ok bool) {
	request := struct { // struct ifreq
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}{data: command}
	copy(request.name[:], i.Name)
	fd := h.raw[unix.NETLINK_ROUTE].Socket.GetFd()
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	return errno == 0
}

// Speed returns an interface's speed in Mbit/s, or 0 if its driver tells none.
func (h *Host) Speed(i *Interface) int {
	settings := &struct { // struct ethtool_cmd
		command uint32
		_       [8]byte
		low     uint16
		_       [14]byte
		high    uint16
		_       [14]byte
	}{command: unix.ETHTOOL_GSET}
	ok := h.ethtool(i, unsafe.Pointer(settings))
	if speed := uint32(settings.high)<<16 | uint32(settings.low); ok && speed <= math.MaxInt32 {
		return int(speed)
	}
	return 0
}

// RXQueues returns how many receive queues an interface uses now, or 0 if its
// driver does not tell. No netlink route event announces a change.
func (h *Host) RXQueues(i *Interface) int {
	channels := &struct { // struct ethtool_channels
		command            uint32
		_                  [4]uint32
		rx, _, _, combined uint32
	}{command: unix.ETHTOOL_GCHANNELS}
	if !h.ethtool(i, unsafe.Pointer(channels)) {
		return 0
	}
	return int(channels.rx + channels.combined)
}
