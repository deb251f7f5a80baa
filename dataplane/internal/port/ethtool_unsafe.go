package port

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// ethtool runs a command whose struct consists of 32-bit words.
func ethtool(name string, words []uint32) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request := struct {
		name [unix.IFNAMSIZ]byte
		data *uint32
		_    [16]byte
	}{data: &words[0]}
	copy(request.name[:unix.IFNAMSIZ-1], name)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return errno
	}
	return nil
}

// channelCount estimates the RX queues, to share memory out among them. A driver that will not say has one.
func channelCount(name string) int {
	const rxCount, combinedCount = 5, 8
	channels := []uint32{unix.ETHTOOL_GCHANNELS, combinedCount: 0}
	if ethtool(name, channels) != nil {
		return 1
	}
	return max(1, int(channels[rxCount]+channels[combinedCount]))
}

// cutsInSoftware reports whether the interface is known to leave UDP segmentation to the kernel.
func cutsInSoftware(name string) bool {
	const (
		featureSet  = 4 // ETH_SS_FEATURES
		maxFeatures = 256
		nameWords   = 32 / 4
		blockWords  = 4
		active      = 2
	)
	// The kernel writes every name, whatever room it is told of.
	count := []uint32{unix.ETHTOOL_GSSET_INFO, 0, 1 << featureSet, 0, 0}
	if ethtool(name, count) != nil || count[4] > maxFeatures {
		return false
	}
	names := [3 + maxFeatures*nameWords]uint32{unix.ETHTOOL_GSTRINGS, featureSet, count[4]}
	states := [2 + maxFeatures/32*blockWords]uint32{unix.ETHTOOL_GFEATURES, maxFeatures / 32}
	if ethtool(name, names[:]) != nil || ethtool(name, states[:]) != nil {
		return false
	}
	for i := range count[4] {
		if unix.BytePtrToString((*byte)(unsafe.Pointer(&names[3+i*nameWords]))) == "tx-udp-segmentation" {
			return states[2+i/32*blockWords+active]&(1<<(i%32)) == 0
		}
	}
	return false
}
