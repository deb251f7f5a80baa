package port

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/ethtool"
)

// offloads remembers the features that attaching an XDP program has turned off, which the kernel leaves off afterwards.
type offloads struct {
	lost   map[int][]string // by interface index
	socket int              // keeps the way to their namespace, while any are lost
}

// note runs attach, and sees what that takes from the interfaces.
func (o *offloads) note(indexes []int, attach func() error) (err error) {
	o.socket, err = unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open a UDP socket: %w", err)
	}
	o.lost = map[int][]string{}
	for _, index := range indexes {
		o.lost[index] = o.driver(index).Merging()
	}
	err = attach()
	for index, before := range o.lost {
		kept := o.driver(index).Merging()
		o.lost[index] = slices.DeleteFunc(before, func(name string) bool { return slices.Contains(kept, name) })
	}
	return err
}

// driver goes by the index, since an interface can be renamed. One that is gone has no name.
func (o *offloads) driver(index int) ethtool.Interface {
	var request unix.Ifreq
	request.SetUint32(uint32(index))
	_ = unix.IoctlIfreq(o.socket, unix.SIOCGIFNAME, &request)
	return ethtool.Interface{Name: request.Name(), Socket: o.socket}
}

// restore is called once the program is off the interface.
func (o *offloads) restore() (err error) {
	if o.lost == nil {
		return nil
	}
	for index, features := range o.lost {
		if driver := o.driver(index); len(features) > 0 && driver.Name != "" && !driver.TurnOn(features) {
			err = errors.Join(err, fmt.Errorf("XDP turned %v off on %s, and the kernel refuses to turn it on again; use ethtool -K", features, driver.Name))
		}
	}
	o.lost = nil
	return errors.Join(err, unix.Close(o.socket))
}
