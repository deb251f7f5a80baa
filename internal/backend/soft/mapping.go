package soft

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// The ring file is mapped in windows, each of which holds many rings, so that vm.max_map_count
// does not limit the rings. The windows stay until the device closes.
const windowBytes = 4 << 20

// view returns a part of the ring file.
func (d *device) view(at abi.MMInfo) ([]byte, error) {
	start, end := at.Offset&^(windowBytes-1), (at.Offset+uint64(at.Size)+windowBytes-1)&^(windowBytes-1)
	window := abi.MMInfo{Offset: start, Size: uint32(end - start)}
	d.mapping.Lock()
	defer d.mapping.Unlock()
	if d.windows[window] == nil {
		mem, err := unix.Mmap(d.ringFD, int64(start), int(window.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err != nil {
			return nil, fmt.Errorf("map a ring of %d bytes (see ulimit -v and vm.max_map_count): %w", window.Size, err)
		}
		_ = unix.Madvise(mem, unix.MADV_DONTDUMP) // a core dump would fill the holes between the rings
		d.windows[window] = mem
	}
	return d.windows[window][at.Offset-start:][:at.Size], nil
}

// openRing leads r to a ring. On failure r stays as it is.
func (d *device) openRing(r *abi.Ring, at abi.MMInfo) error {
	mem, err := d.view(at)
	if err != nil {
		return err
	}
	ring, err := abi.OpenRing(mem)
	if err == nil {
		*r = ring
	}
	return err
}

// followRing follows a ring that the daemon has moved. If that fails the daemon serves
// a ring that nobody reads, and only ending the context tells the program so.
func (d *device) followRing(r *abi.Ring, at abi.MMInfo) error {
	err := d.openRing(r, at)
	if err != nil {
		d.Fail()
	}
	return err
}
