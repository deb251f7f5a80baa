package check

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
)

// remembered is how many destroyed QPs, and how many of a device's deregistered regions, a finding can still name.
const remembered = 4096

// The nouns of objects.
const (
	nounPD     = "PD"
	nounRegion = "memory region"
	nounWindow = "memory window"
	nounCQ     = "CQ"
	nounSRQ    = "SRQ"
	nounQP     = "QP"
	nounAH     = "address handle"
	nounTD     = "thread domain"
	nounXRCD   = "XRC domain"
	nounDM     = "piece of device memory"
)

type objectID struct {
	noun   string
	handle uint32
}

type object struct {
	objectID
	serial      int
	made, ended *site
	destroyed   bool
	uses        []objectID

	maxSGE, depth uint32     // of an SRQ
	address       netip.Addr // of an AH
	number        uint32     // by which a send names an AH
	region        *region
	qp            *qp
}

func (o *object) String() string {
	switch {
	case o.qp != nil:
		return o.qp.String()
	case o.region != nil:
		return fmt.Sprintf("a memory region of %v", o.region.addresses)
	case o.noun == nounSRQ || o.noun == nounAH || o.noun == nounXRCD:
		return "an " + o.noun
	}
	return "a " + o.noun
}

type region struct {
	*object
	key       uint32
	addresses cause.Range
	access    rdma.Access
	ofBuffer  bool // device memory or a dma-buf, which does not count as locked
	lost      cause.Range
	lostHow   string
	lostAt    *site
}

type qp struct {
	*object
	device         *device
	number         uint32
	kind           rdma.QPType
	caps           rdma.QPCaps
	sendCQ, recvCQ *object
	attr           rdma.QPAttr // as the program set them
	connected      *site       // the move to RTR
	started        *site       // the move to RTS
	reset          *site       // the latest move to RESET
	begunAt        time.Time   // the move to INIT
	tracks         map[cause.Queue]uint64

	failure      *explanation // since the last RESET
	stale        *explanation // of a remote access to memory that was given back
	wasNotReady  bool
	usedStale    bool
	changesSends bool   // a change of a send buffer was held against it
	peerDepth    uint64 // the READs that its peer is known to allow
}

func (q *qp) String() string { return fmt.Sprintf("QP %d", q.number) }

func (q *qp) takesDatagrams() bool {
	return q.kind == rdma.QPTypeUD && !q.destroyed && q.device.watch != nil && q.attr.State >= rdma.QPRTR && q.attr.State != rdma.QPError
}

// device is an open context, as its commands have left it.
type device struct {
	name        string
	owner, user *process // the one that opened it, and the last to use it
	watch       *watch   // nil if there is none, or it has ended
	closed      *site
	reading     *site // the latest read of a completion channel
	leaksTold   bool
	limits      map[nic.Limit]uint32 // if the program has asked for them

	objects      map[objectID]*object
	made         int
	qps          map[uint32]*qp
	regions      map[uint32]*region // by key, with the latest of those that are deregistered
	deregistered []uint32
	windows      map[uint32]*object // by key, without its tag; also those that are deallocated
	ahs          map[uint32]*object // by number
}

func newDevice(p *process, name string) *device {
	return &device{
		name: name, owner: p, user: p, objects: map[objectID]*object{}, qps: map[uint32]*qp{}, regions: map[uint32]*region{},
		windows: map[uint32]*object{}, ahs: map[uint32]*object{},
	}
}

func (d *device) add(noun string, handle uint32, at *site, uses ...objectID) *object {
	d.made++
	o := &object{objectID: objectID{noun, handle}, serial: d.made, made: at, uses: uses}
	d.objects[o.objectID] = o
	return o
}

// living returns the objects in the order of their making.
func (d *device) living() []*object {
	return slices.SortedFunc(maps.Values(d.objects), func(a, b *object) int { return cmp.Compare(a.serial, b.serial) })
}

func (c *Checker) destroy(d *device, id objectID, at *site) {
	o := d.objects[id]
	if o == nil {
		return
	}
	delete(d.objects, id)
	o.destroyed, o.ended = true, at
	switch {
	case o.qp != nil:
		o.qp.tracks = nil
		c.qps.bury(o.qp)
	case o.noun == nounAH:
		delete(d.ahs, o.number)
	case o.noun == nounWindow && len(d.windows) > len(d.objects)+remembered:
		maps.DeleteFunc(d.windows, func(_ uint32, other *object) bool { return other.destroyed && other != o })
	case o.region != nil:
		c.unpin(d, o.region)
		d.deregistered = append(d.deregistered, o.region.key)
		if len(d.deregistered) > remembered {
			if oldest := d.regions[d.deregistered[0]]; oldest != nil && oldest.destroyed {
				delete(d.regions, oldest.key)
			}
			d.deregistered = d.deregistered[1:]
		}
	}
}

// reportLeaks passes over the domains that librdmacm keeps for each device.
func (c *Checker) reportLeaks(d *device, when string) {
	if d.leaksTold {
		return
	}
	d.leaksTold = true
	for _, o := range d.living() {
		if o.region != nil {
			d.owner.pinned -= o.region.pinnedBytes()
		}
		if o.noun != nounPD && o.noun != nounXRCD || !o.made.caller().isOneOf("librdmacm") {
			c.report.add(d.owner, warning(leak, "%v is still alive at %s", o, when).at(o.made, "made").about(o.noun))
		}
	}
}

// qpIndex finds the QPs of all processes by number, and the latest of those that are gone.
type qpIndex struct {
	byNumber map[uint32][]*qp
	buried   []*qp
}

func (x *qpIndex) add(q *qp) {
	x.byNumber[q.number] = append(x.byNumber[q.number], q)
	q.device.qps[q.number] = q
}

// on returns the latest QP of a number on a node, or nil.
func (x *qpIndex) on(n *node, number uint32) (found *qp) {
	for _, q := range x.byNumber[number] {
		if q.device.owner.node == n {
			found = q
		}
	}
	return found
}

func (x *qpIndex) bury(q *qp) {
	x.buried = append(x.buried, q)
	if len(x.buried) <= remembered {
		return
	}
	q, x.buried = x.buried[0], x.buried[1:]
	delete(q.device.qps, q.number)
	x.byNumber[q.number] = slices.DeleteFunc(x.byNumber[q.number], func(other *qp) bool { return other == q })
	if len(x.byNumber[q.number]) == 0 {
		delete(x.byNumber, q.number)
	}
}
