package reliability_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// mapSilentFile replaces memory with a file whose FUSE server never answers a read, so that
// whoever touches it waits until this process ends. The mount is in the process's own mount namespace.
func mapSilentFile(memory []byte) error {
	device := must(unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0))
	dir := must(os.MkdirTemp(os.Getenv("ROCED_RUN_DIR"), "fuse"))
	if err := unix.Mount("silent", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", device)); err != nil {
		return fmt.Errorf("mount FUSE: %w", err)
	}
	go serveSilence(device)
	file := must(unix.Open(dir+"/file", unix.O_RDONLY, 0))
	defer unix.Close(file)
	_, err := unix.MmapPtr(file, 0, unsafe.Pointer(&memory[0]), uintptr(len(memory)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_FIXED)
	return err
}

// serveSilence speaks as much of linux/fuse.h as it takes to open a file.
func serveSilence(device int) {
	const lookup, open, read, initialize, interrupt = 1, 14, 15, 26, 36
	host := binary.NativeEndian
	for request := make([]byte, 1<<20); ; {
		if _, err := unix.Read(device, request); err != nil {
			return
		}
		reply := make([]byte, 16+128) // fuse_out_header, and the longest body
		body := reply[16:]
		switch host.Uint32(request[4:]) {
		case initialize: // fuse_init_out: version 7.31
			host.PutUint32(body, 7)
			host.PutUint32(body[4:], 31)
			reply = reply[:16+64]
		case lookup: // fuse_entry_out: node, how long it and its attributes hold, size, mode
			host.PutUint64(body, 2)
			host.PutUint64(body[16:], 3600)
			host.PutUint64(body[24:], 3600)
			host.PutUint64(body[48:], bulkSize)
			host.PutUint32(body[100:], unix.S_IFREG|0o644)
		case open:
			reply = reply[:16+16]
		case read:
			fmt.Println("a reader waits")
			continue
		case interrupt:
			continue
		default:
			unsupported := -int32(unix.ENOSYS)
			host.PutUint32(reply[4:], uint32(unsupported))
			reply = reply[:16]
		}
		host.PutUint32(reply, uint32(len(reply)))
		copy(reply[8:16], request[8:16])
		_, _ = unix.Write(device, reply)
	}
}
