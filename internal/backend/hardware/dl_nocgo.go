//go:build !cgo

package hardware

import (
	"errors"
	"fmt"
	"syscall"
)

func load(library string, _ map[string]*function) error {
	return fmt.Errorf("hardware needs %s, which a program built without cgo cannot load; build it with CGO_ENABLED=1: %w",
		library, errors.ErrUnsupported)
}

func (function) invoke([]uintptr) (uintptr, syscall.Errno) { return 0, syscall.ENOSYS }
