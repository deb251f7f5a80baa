package netwatch

import (
	"math"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Speed returns an interface's speed in Mbit/s, or 0 if its driver tells none.
// It asks ethtool, because /sys may show another network namespace.
func (h *Host) Speed(i *Interface) int {
	// struct ethtool_cmd, and a struct ifreq that points to it.
	settings := &struct {
		command uint32
		_       [8]byte
		low     uint16
		_       [14]byte
		high    uint16
		_       [14]byte
	}{command: unix.ETHTOOL_GSET}
	request := struct {
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}{data: unsafe.Pointer(settings)}
	copy(request.name[:], i.Name)
	fd := h.raw[unix.NETLINK_ROUTE].Socket.GetFd()
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	speed := uint32(settings.high)<<16 | uint32(settings.low)
	if errno != 0 || speed > math.MaxInt32 {
		return 0
	}
	return int(speed)
}
