package abi

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// NewSealedFile makes memory to be shared, whose size neither side can change. So neither ever touches an unmapped page.
func NewSealedFile(name string, size int64) (*os.File, error) {
	return newSharedFile(name, size, unix.F_SEAL_GROW)
}

// NewGrowingFile is NewSealedFile for memory that begins empty, and may grow.
func NewGrowingFile(name string) (*os.File, error) { return newSharedFile(name, 0, 0) }

func newSharedFile(name string, size int64, seals int) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("make the shared memory %s: %w", name, err)
	}
	file := os.NewFile(uintptr(fd), name)
	err = file.Truncate(size)
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("give %s %d bytes: %w", name, size, err), file.Close())
	}
	return file, nil
}
