package abi

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// NewSealedFile makes memory to be shared, whose size neither side can change. So neither ever touches an unmapped page.
func NewSealedFile(name string, size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("make the shared memory %s: %w", name, err)
	}
	file := os.NewFile(uintptr(fd), name)
	err = file.Truncate(size)
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("give %s %d bytes: %w", name, size, err), file.Close())
	}
	return file, nil
}

// MapSealedFile is NewSealedFile, and maps all of the file.
func MapSealedFile(name string, size int64) (*os.File, []byte, error) {
	file, err := NewSealedFile(name, size)
	if err != nil {
		return nil, nil, err
	}
	mem, err := unix.Mmap(int(file.Fd()), 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_NORESERVE)
	if err != nil {
		return nil, nil, errors.Join(fmt.Errorf("map the %d bytes of %s: %w", size, name, err), file.Close())
	}
	return file, mem, nil
}
