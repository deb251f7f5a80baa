package reliability_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// slowFileSize is the size of a file from openSlowFile, which holds zeros.
const slowFileSize = 64 << 20

// openSlowFile opens a file that this process serves through FUSE. Whoever first touches one of
// its pages waits until onRead has called answer. The mount has no path, and ends with the file.
func openSlowFile(onRead func(answer func())) *os.File {
	device := must(unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0))
	config := must(unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC))
	defer unix.Close(config)
	err := unix.FsconfigSetFlag(config, "allow_other")
	for key, value := range map[string]string{"fd": strconv.Itoa(device), "rootmode": "40000", "user_id": "0", "group_id": "0"} {
		err = errors.Join(err, unix.FsconfigSetString(config, key, value))
	}
	if err := errors.Join(err, unix.FsconfigCreate(config)); err != nil {
		panic(fmt.Errorf("mount FUSE: %w", err))
	}
	mount := must(unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0))
	defer unix.Close(mount)
	go serveFUSE(os.NewFile(uintptr(device), "/dev/fuse"), onRead)
	return os.NewFile(uintptr(must(unix.Openat(mount, "file", unix.O_RDONLY|unix.O_CLOEXEC, 0))), "slow file")
}

// mapSilentFile replaces memory with pages that block until this process ends.
func mapSilentFile(memory []byte) error {
	file := openSlowFile(func(func()) { fmt.Println("a reader waits") })
	defer file.Close()
	_, err := unix.MmapPtr(int(file.Fd()), 0, unsafe.Pointer(&memory[0]), uintptr(len(memory)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_FIXED)
	return err
}

// serveFUSE speaks as much of linux/fuse.h as it takes to open and read a file.
func serveFUSE(device *os.File, onRead func(answer func())) {
	defer device.Close()
	const lookup, forget, open, read, initialize, interrupt = 1, 2, 14, 15, 26, 36
	host := binary.NativeEndian
	for request := make([]byte, 1<<20); ; {
		if _, err := device.Read(request); err != nil {
			return
		}
		reply := make([]byte, 16+128) // fuse_out_header, and the longest body
		body := reply[16:]
		opcode := host.Uint32(request[4:])
		switch opcode {
		case initialize: // fuse_init_out: version 7.31
			host.PutUint32(body, 7)
			host.PutUint32(body[4:], 31)
			reply = reply[:16+64]
		case lookup: // fuse_entry_out: node, how long it and its attributes hold, size, mode
			host.PutUint64(body, 2)
			host.PutUint64(body[16:], 3600)
			host.PutUint64(body[24:], 3600)
			host.PutUint64(body[48:], slowFileSize)
			host.PutUint32(body[100:], unix.S_IFREG|0o644)
		case open: // fuse_open_out
			// A child closes the file as it starts, while the Go runtime waits for it and may not serve a flush.
			const noFlush = 1 << 5
			host.PutUint32(body[8:], noFlush)
			reply = reply[:16+16]
		case read: // fuse_read_in follows a header of 40 bytes
			reply = make([]byte, 16+host.Uint32(request[40+16:]))
		case forget, interrupt:
			continue
		default:
			unsupported := -int32(unix.ENOSYS)
			host.PutUint32(reply[4:], uint32(unsupported))
			reply = reply[:16]
		}
		host.PutUint32(reply, uint32(len(reply)))
		copy(reply[8:16], request[8:16])
		answer := func() { _, _ = device.Write(reply) } // the reader may have gone
		if opcode == read {
			onRead(answer)
		} else {
			answer()
		}
	}
}
