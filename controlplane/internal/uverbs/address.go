package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

const flowLabelMask = 1<<20 - 1

type addressHandle struct {
	resource
	*dataplane.AH
}

// useAddress turns an address vector into IP addresses and gives them to use. A wrong GID index is the
// commonest mistake with RoCE, so an address that leads nowhere is refused with the GIDs to choose from.
func (c *context) useAddress(dest abi.QPDest, use func(rdma.Address) error) error {
	gids := c.link.currentPort().GIDs
	address, err := resolveGIDs(dest, gids)
	if err == nil {
		err = use(address)
		if !errors.As(err, new(*dataplane.RouteError)) {
			return err
		}
		err = fmt.Errorf("from GID %d (%s) to %s: %w", dest.SGIDIndex, address.Src, address.Dst, err)
	}
	errno, _ := errors.AsType[unix.Errno](err)
	return cause.Errorf(cause.BadAddress, cmp.Or(errno, unix.EIO), "%v; the GIDs of %s are %s", err, c.link.config.Name, listGIDs(gids))
}

func resolveGIDs(dest abi.QPDest, gids []abi.GID) (a rdma.Address, err error) {
	if err := checkPort(dest.PortNum); err != nil {
		return a, err
	}
	if dest.IsGlobal == 0 {
		return a, abi.Errorf(unix.EINVAL, "the address has no GID, which RoCE needs: give the program a GID index, or have it use rdma_cm")
	}
	i := slices.IndexFunc(gids, func(g abi.GID) bool { return g.Index == int(dest.SGIDIndex) })
	if i < 0 {
		return a, abi.Errorf(unix.ENODATA, "GID index %d is not in use", dest.SGIDIndex)
	}
	a = dest.Address()
	a.Src, a.FlowLabel = gids[i].Addr, a.FlowLabel&flowLabelMask
	if a.Dst.IsUnspecified() {
		return a, abi.Errorf(unix.EINVAL, "the destination GID is zero")
	}
	if a.Src.Is4() != a.Dst.Is4() {
		return a, abi.Errorf(unix.EINVAL, "GID %d (%s) cannot reach %s, which is of the other IP version", dest.SGIDIndex, a.Src, a.Dst)
	}
	return a, nil
}

func listGIDs(gids []abi.GID) string {
	const most = 16
	var names []string
	for _, g := range gids[:min(len(gids), most)] {
		names = append(names, fmt.Sprintf("%d: %s", g.Index, g.Addr))
	}
	if len(gids) > most {
		names = append(names, "...")
	}
	return "[" + strings.Join(names, ", ") + "]"
}

func (c *context) createAH(cmd abi.CreateAHCmd) (resp both[abi.HandleResp, abi.AHNumberResp], err error) {
	ah := new(addressHandle)
	pd, err := c.pds.getPart(&ah.resource, cmd.PDHandle)
	if err != nil {
		return resp, err
	}
	dest := abi.QPDest{
		DGID: cmd.DGID, FlowLabel: cmd.FlowLabel, SGIDIndex: cmd.SGIDIndex, HopLimit: cmd.HopLimit,
		TrafficClass: cmd.TrafficClass, IsGlobal: cmd.IsGlobal, PortNum: cmd.PortNum,
	}
	resp.Core, err = add(c, &c.ahs, ah, quota.Usage{quota.AddressHandles: 1}, func() error {
		return c.useAddress(dest, func(a rdma.Address) error {
			return c.call.Meanwhile(func() (err error) {
				ah.AH, err = c.client.CreateAH(pd.number, a)
				return err
			})
		})
	})
	if err != nil {
		return resp, err
	}
	resp.Driver.Number = ah.Number()
	return resp, nil
}

func (c *context) destroyAH(cmd abi.HandleCmd) error {
	return destroy(c, &c.ahs, cmd.Handle, func(ah *addressHandle) error {
		ah.Destroy()
		return nil
	})
}
