package uverbs

import (
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// footprint is what a client's object takes of the daemon's process. The
// system limits each part, and the Go runtime dies if it cannot map memory, so
// clients together never get all, and one client never gets all of theirs.
type footprint struct{ descriptors, mappings, bytes int64 }

const addressSpace = 1 << 47

// An event queue has two descriptors, and a third while it has a backlog.
var (
	channelFootprint    = footprint{descriptors: 3}
	connectionFootprint = footprint{descriptors: 1 + 3}
)

func systemRoom() footprint {
	files := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // cannot fail
	room := footprint{descriptors: int64(min(files.Cur, math.MaxInt32)), mappings: 65530, bytes: addressSpace}
	if text, err := os.ReadFile("/proc/sys/vm/max_map_count"); err == nil {
		_, _ = fmt.Sscan(string(text), &room.mappings) // else the kernel's default stays
	}
	return room
}

func (s *session) occupy(f footprint) error {
	s.server.mu.Lock()
	defer s.server.mu.Unlock()
	return s.occupyLocked(f)
}

func (s *session) occupyLocked(f footprint) error {
	room := s.server.room
	exceeds := func(r resource, n, room int64) bool {
		return n > 0 && (s.server.used[r]+n > room*7/8 || s.account.used[r]+n > room*3/4)
	}
	switch {
	case exceeds(descriptors, f.descriptors, room.descriptors):
		return abi.Errorf(unix.EMFILE, "too many connections and completion channels for roced's limit of %d open files; raise its LimitNOFILE", room.descriptors)
	case exceeds(mappings, f.mappings, room.mappings):
		return abi.Errorf(unix.ENOMEM, "too many open devices and shared regions for roced's limit of %d mappings; raise vm.max_map_count and restart it", room.mappings)
	case exceeds(mappedBytes, f.bytes, room.bytes):
		return abi.Errorf(unix.ENOMEM, "open devices and shared regions fill roced's address space; a lower max-client-ring-memory makes each device take less")
	}
	s.addFootprintLocked(f, 1)
	return nil
}

func (s *session) vacate(f footprint) {
	s.server.mu.Lock()
	defer s.server.mu.Unlock()
	s.addFootprintLocked(f, -1)
}

func (s *session) addFootprintLocked(f footprint, sign int64) {
	s.adjustLocked(descriptors, sign*f.descriptors)
	s.adjustLocked(mappings, sign*f.mappings)
	s.adjustLocked(mappedBytes, sign*f.bytes)
}

// createOccupying is create for an object that has a footprint.
func createOccupying[T any](c *context, r resource, f footprint, build func() (T, error)) (T, error) {
	return create(c, r, func() (object T, err error) {
		if err := c.occupy(f); err != nil {
			c.warn("a client reached a limit", err)
			return object, err
		}
		if object, err = build(); err != nil {
			c.vacate(f)
		}
		return object, err
	})
}
