// Package nic is the limits and the missing features of real NICs. A device can take on those of one,
// and the checker holds a program against all of them. docs/nics.md gives the source of each figure.
package nic

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/rdma"
)

// Limit is a size of which a NIC allows only so much.
type Limit int

// The limits, with their names in ibv_query_device.
const (
	Requests    Limit = iota // max_qp_wr
	Receives                 // which no attribute tells, if it is not max_qp_wr
	SGEs                     // max_sge
	ReadSGEs                 // max_sge_rd
	Inline                   // which no attribute tells
	CQEs                     // max_cqe
	SRQRequests              // max_srq_wr
	SRQSGEs                  // max_srq_sge
	ReadsIn                  // max_qp_rd_atom
	ReadsOut                 // max_qp_init_rd_atom
	DeviceBytes              // max_dm_size
)

// Feature is something that roced has, and some NIC lacks. Its value completes "the NIC has no".
type Feature string

// The features.
const (
	UC          Feature = "UC QPs"
	UD          Feature = "UD QPs"
	Multicast   Feature = "multicast"
	SRQ         Feature = "SRQs"
	SRQResize   Feature = "resizing of SRQs"
	CQResize    Feature = "resizing of CQs"
	Timestamps  Feature = "completion timestamps"
	Windows     Feature = "memory windows"
	OnDemand    Feature = "on-demand paging"
	Atomics     Feature = "atomics"
	AtomicWrite Feature = "ATOMIC_WRITE"
	Flush       Feature = "FLUSH"

	XRC            Feature = "XRC"
	AlternatePaths Feature = "alternate paths"
	ThreadDomains  Feature = "thread and parent domains"
	Allocators     Feature = "allocators in parent domains"
	DeviceMemory   Feature = "device memory"
	Dmabuf         Feature = "dma-buf regions"
	CQModeration   Feature = "CQ moderation"
	IgnoreOverrun  Feature = "CQs that ignore overruns"
	PortSpeed      Feature = "ibv_query_port_speed"
)

// Profile is one NIC. The zero value limits nothing and lacks nothing.
type Profile struct {
	Name, Title string
	Limits      map[Limit]uint32
	Lacks       []Feature
	// ClipsInline says that a QP which asks for more inline bytes gets the limit, with no error.
	ClipsInline bool
}

var profiles = []Profile{
	{
		Name: "connectx-6", Title: "NVIDIA's ConnectX-6",
		Limits: map[Limit]uint32{Requests: 32768, Receives: 32768, SGEs: 30, ReadSGEs: 30, CQEs: 1<<22 - 1, SRQRequests: 32767, SRQSGEs: 31, ReadsIn: 16, ReadsOut: 16, DeviceBytes: 128 << 10},
		Lacks:  []Feature{SRQResize, AtomicWrite, Flush, AlternatePaths},
	},
	{
		Name: "e810", Title: "Intel's E810",
		Limits: map[Limit]uint32{Requests: 4063, Receives: 32768, SGEs: 13, ReadSGEs: 13, Inline: 101, CQEs: 1<<20 - 2, ReadsIn: 127, ReadsOut: 255},
		Lacks:  []Feature{UC, SRQ, SRQResize, OnDemand, Atomics, AtomicWrite, Flush, ThreadDomains, Allocators, DeviceMemory, CQModeration, IgnoreOverrun, PortSpeed, XRC, AlternatePaths},
	},
	{
		Name: "hns", Title: "Huawei's Kunpeng 920", ClipsInline: true,
		Limits: map[Limit]uint32{Requests: 32768, Receives: 32768, SGEs: 64, ReadSGEs: 1, Inline: 32, CQEs: 1 << 22, SRQRequests: 32768, SRQSGEs: 64, ReadsIn: 128, ReadsOut: 128},
		Lacks:  []Feature{UC, UD, Multicast, SRQResize, CQResize, Timestamps, Windows, OnDemand, AtomicWrite, Flush, Allocators, DeviceMemory, Dmabuf, IgnoreOverrun, PortSpeed, XRC, AlternatePaths},
	},
}

// opcodes are the work requests that come with a feature.
var opcodes = map[Feature]uint32{
	Atomics:     1<<rdma.WRCompareSwap | 1<<rdma.WRFetchAdd,
	Windows:     1<<rdma.WRBindMW | 1<<rdma.WRLocalInv,
	AtomicWrite: 1 << rdma.WRAtomicWrite,
	Flush:       1 << rdma.WRFlush,
}

// Names lists the NICs.
func Names() (names []string) {
	for _, p := range profiles {
		names = append(names, p.Name)
	}
	return names
}

// Find returns the NIC of a name, in any letter case. The empty name gives the zero Profile.
func Find(name string) (Profile, error) {
	if i := slices.Index(Names(), strings.ToLower(name)); i >= 0 {
		return profiles[i], nil
	}
	if name != "" {
		return Profile{}, fmt.Errorf("no NIC is named %q; choose from %s", name, strings.Join(Names(), ", "))
	}
	return Profile{}, nil
}

// Strictest returns the NIC that first refuses a growing size.
func Strictest(l Limit) (strictest Profile) {
	for _, p := range profiles {
		if p.refuses(l) && (!strictest.refuses(l) || p.Limits[l] < strictest.Limits[l]) {
			strictest = p
		}
	}
	return strictest
}

func (p Profile) refuses(l Limit) bool { return p.Limits[l] > 0 && (l != Inline || !p.ClipsInline) }

// Clip returns as much of a size as the NIC allows.
func (p Profile) Clip(l Limit, size uint32) uint32 { return min(size, cmp.Or(p.Limits[l], size)) }

// Check refuses a size that the NIC would. The name is the argument's.
func (p Profile) Check(l Limit, name string, size uint32) error {
	if !p.refuses(l) {
		return nil
	}
	return cause.CheckSize(name, int(size), 0, int(p.Limits[l]))
}

// Has reports whether the NIC has a feature.
func (p Profile) Has(f Feature) bool { return !slices.Contains(p.Lacks, f) }

// Require refuses the use of a feature that the NIC lacks.
func (p Profile) Require(f Feature) error {
	if p.Has(f) {
		return nil
	}
	return cause.Errorf(cause.Unsupported, unix.EOPNOTSUPP, "the device stands in for %s, which has no %s", p.Title, f)
}

// MissingOpcodes has a bit for each rdma.WROpcode that cannot be posted.
func (p Profile) MissingOpcodes() (mask uint32) {
	for _, f := range p.Lacks {
		mask |= opcodes[f]
	}
	return mask
}
