package uverbs

import (
	"cmp"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/controlplane/internal/session"
	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/wire"
)

// The QP types that the kernel has and roced lacks.
const (
	qpTypeRawPacket = 8
	qpTypeDriver    = 0xff
)

type queuePair struct {
	resource
	*dataplane.QP
	owner          *context
	creator        session.Peer
	params         abi.QPParams
	async          eventSource
	sendCQ, recvCQ *completionQueue
	srq            *sharedQueue // nil if it has none
	shared         *sharedQP    // nil unless it is a handle of an XRC receive QP, which has no PD or CQs
	xrcd           *xrcHandle   // likewise
	modifying      sync.Mutex   // guards targets
	targets        []target     // of its paths
	groups         map[netip.Addr]bool
	lingers        atomic.Bool
	begun          atomic.Bool // it has left RESET

	// The admin API holds inspecting while it uses a listed QP from another goroutine.
	inspecting sync.Mutex
	listed     bool
}

func (c *context) createQP(cmd abi.CreateQPCmd) (both[abi.CreateQPResp, abi.RxeCreateQPResp], error) {
	return c.newQP(cmd.QPParams)
}

func (c *context) createQPEx(cmd abi.ExCreateQPCmd) (resp both[abi.ExCreateQPResp, abi.RxeCreateQPResp], err error) {
	if cmd.CompMask != 0 || cmd.CreateFlags != 0 {
		return resp, abi.Errorf(unix.EOPNOTSUPP, "QP create flags (%#x) and indirection tables are not supported", cmd.CreateFlags)
	}
	made, err := c.newQP(cmd.QPParams)
	resp.Core = abi.ExCreateQPResp{CreateQPResp: made.Core, ExResp: exResp[abi.ExCreateQPResp]()}
	resp.Driver = made.Driver
	return resp, err
}

func (c *context) newQP(p abi.QPParams) (resp both[abi.CreateQPResp, abi.RxeCreateQPResp], err error) {
	if rdma.QPType(p.QPType) == rdma.QPTypeXRCRecv {
		resp.Core, err = c.createSharedQP(p)
		return resp, err
	}
	if err := c.admitQP(&p); err != nil {
		return resp, err
	}
	qp := &queuePair{owner: c, creator: *c.caller.peer, params: p, async: eventSource{queue: c.async, element: p.UserHandle}}
	spec, err := c.specify(qp)
	if err != nil {
		return resp, err
	}
	err = c.acquire(&qp.resource, quota.Usage{quota.QueuePairs: 1}, func() error {
		if err := c.createListed(qp, c.client.CreateQP, spec); err != nil {
			return err
		}
		return c.chargeRings(func() { c.discard(qp) })
	})
	if err != nil {
		return resp, err
	}
	c.qps.set(qp.Handle(), qp)
	resp.Core = abi.CreateQPResp{QPHandle: qp.Handle(), QPN: uint32(qp.Number()), QPSizes: abi.NewQPSizes(qp.Caps()), MissingOpcodes: c.nic().MissingOpcodes()}
	resp.Driver = abi.RxeCreateQPResp{RQ: mmInfo(qp.RecvMapping()), SQ: mmInfo(qp.SendMapping())}
	return resp, nil
}

// specify finds the objects that a new QP names.
func (c *context) specify(qp *queuePair) (spec dataplane.QPSpec, err error) {
	p := qp.params
	spec = dataplane.QPSpec{
		Type: rdma.QPType(p.QPType), SignalAll: p.SQSigAll != 0, OnEvent: qp.async.raise,
		Caps: p.Caps(), Watcher: c.watcher(),
	}
	switch spec.Type {
	case rdma.QPTypeRC, rdma.QPTypeUC, rdma.QPTypeUD, rdma.QPTypeXRCSend:
	case qpTypeRawPacket, qpTypeDriver:
		return spec, abi.Errorf(unix.EOPNOTSUPP, "QP type %d is not supported; roced has RC, XRC, UC and UD", p.QPType)
	default:
		return spec, abi.Errorf(unix.EINVAL, "%d is no QP type; set qp_type to IBV_QPT_RC, IBV_QPT_UC or IBV_QPT_UD", p.QPType)
	}
	pd, err := c.pds.getPart(&qp.resource, p.PDHandle)
	if err != nil {
		return spec, err
	}
	qp.sendCQ, err = c.cqs.getPart(&qp.resource, p.SendCQHandle)
	if err != nil {
		return spec, err
	}
	qp.recvCQ, err = c.cqs.getPart(&qp.resource, p.RecvCQHandle)
	if err != nil {
		return spec, err
	}
	spec.PD, spec.SendCQ, spec.RecvCQ = pd.number, qp.sendCQ.CQ, qp.recvCQ.CQ
	if p.IsSRQ != 0 {
		qp.srq, err = c.srqs.getPart(&qp.resource, p.SRQHandle)
		if err != nil {
			return spec, err
		}
		if qp.srq.xrc.Load() {
			return spec, abi.Errorf(unix.EINVAL, "only the receive QPs of its domain can use an XRC SRQ")
		}
		spec.SRQ = qp.srq.SRQ
	}
	return spec, nil
}

func (c *context) modifyQP(cmd abi.ModifyQPCmd) error {
	qp, err := c.qps.get(cmd.QPHandle)
	if err != nil {
		return err
	}
	changesState, resets := rdma.AttrMask(cmd.AttrMask)&rdma.AttrState != 0, cmd.Attr().State == rdma.QPReset
	if changesState && resets {
		qp.NoteDropping(false)
	}
	who := c.caller.peer
	if err := c.waitWith(&qp.resource, func() error { return c.applyAttributes(who, qp, cmd) }); err != nil {
		return fmt.Errorf("QP %d: %w", qp.Number(), err)
	}
	if changesState {
		qp.begun.Store(!resets)
	}
	return nil
}

func (c *context) applyAttributes(who *session.Peer, qp *queuePair, cmd abi.ModifyQPCmd) error {
	mask := rdma.AttrMask(cmd.AttrMask)
	if unknown := mask &^ (rdma.AttrDestQP<<1 - 1); unknown != 0 {
		return abi.Errorf(unix.EOPNOTSUPP, "the attributes %v, such as a rate limit, are not supported", unknown)
	}
	if mask&rdma.AttrDestQP != 0 && cmd.DestQPNum > wire.Mask24 {
		return abi.Errorf(unix.EINVAL, "destination QP number %d has more than 24 bits", cmd.DestQPNum)
	}
	attr := cmd.Attr()
	if err := c.admitReads(attr, mask); err != nil {
		return err
	}
	if mask&rdma.AttrQKey != 0 && attr.QKey >= rdma.PrivilegedQKey && !who.MaySendRaw() {
		return abi.Errorf(unix.EPERM, "Q_Key %#x is privileged, and needs CAP_NET_RAW; use one below %#x", attr.QKey, rdma.PrivilegedQKey)
	}
	if mask&rdma.AttrAltPath == 0 {
		return c.modifyWithAddress(qp, cmd.Dest, attr, mask)
	}
	if err := cmp.Or(c.nic().Require(nic.AlternatePaths), checkPort(cmd.AltPortNum), cause.CheckSize("alt_pkey_index", int(cmd.AltPKeyIndex), 0, 0)); err != nil {
		return err
	}
	return c.useAddress(cmd.AltDest, func(a rdma.Address) error {
		attr.AltAddress = a
		return c.modifyWithAddress(qp, cmd.Dest, attr, mask)
	})
}

func (c *context) modifyWithAddress(qp *queuePair, dest abi.QPDest, attr rdma.QPAttr, mask rdma.AttrMask) error {
	if mask&rdma.AttrAV == 0 {
		return qp.modify(attr, mask)
	}
	return c.useAddress(dest, func(a rdma.Address) error {
		attr.Address = a
		return qp.modify(attr, mask)
	})
}

func (c *context) modifyQPEx(cmd abi.ExModifyQPCmd) (resp both[struct{}, struct{}], err error) {
	return resp, c.modifyQP(cmd.ModifyQPCmd)
}

func (c *context) queryQP(cmd abi.QueryQPCmd) (abi.QueryQPResp, error) {
	qp, err := c.qps.get(cmd.QPHandle)
	if err != nil {
		return abi.QueryQPResp{}, err
	}
	status := qp.Status()
	a := status.Attr
	resp := abi.QueryQPResp{
		Dest: abi.NewQPDest(a.Address), QPSizes: abi.NewQPSizes(qp.Caps()), SQDraining: abi.Bit(status.Attr.Draining), SQSigAll: min(qp.params.SQSigAll, 1),
		QPState: uint8(a.State), CurQPState: uint8(a.State), PathMTU: uint8(a.PathMTU),
		QKey: a.QKey, RQPSN: uint32(a.RQPSN), SQPSN: uint32(a.SQPSN), DestQPNum: uint32(a.DestQP),
		QPAccessFlags: uint32(a.Access), PKeyIndex: a.PKeyIndex, PortNum: a.Port,
		MaxRdAtomic: a.MaxRdAtomic, MaxDestRdAtomic: a.MaxDestRdAtomic,
		MinRNRTimer: a.MinRNRTimer, Timeout: a.Timeout, RetryCnt: a.RetryCount, RNRRetry: a.RNRRetry,
		AltDest: abi.NewQPDest(a.AltAddress), AltPortNum: abi.Bit(a.AltAddress.Dst.IsValid()), AltTimeout: a.AltTimeout, PathMigState: uint8(a.MigState),
	}
	return resp, nil
}

func (c *context) qpFailure(cmd abi.HandleCmd) error {
	qp, err := c.qps.get(cmd.Handle)
	if err != nil {
		return err
	}
	if status := qp.Status(); status.Failure != nil {
		return &abi.Error{Errno: unix.ECONNABORTED, Text: status.LastError, Cause: status.Failure}
	}
	return nil
}

func (c *context) destroyQP(cmd abi.ObjectCmd) (resp abi.DestroyResp, err error) {
	err = destroy(c, &c.qps, cmd.Handle, func(qp *queuePair) error {
		if qp.shared != nil {
			c.closeSharedQP(cmd.Handle, qp)
		} else if err := c.freeQP(qp); err != nil {
			return err
		}
		resp.EventsReported = qp.async.withdraw()
		return nil
	})
	return resp, err
}

func (c *context) freeQP(qp *queuePair) error {
	if n := len(qp.groups); n > 0 {
		return cause.Errorf(cause.InUse, unix.EBUSY, "QP %d is attached to %d multicast groups; detach it first", qp.Number(), n)
	}
	qp.NoteDropping(true)
	if err := c.waitWith(&qp.resource, qp.Destroy); err != nil {
		return err
	}
	c.unlist(qp)
	c.settleRings()
	return nil
}
