package uverbs

import (
	"bytes"
	"errors"
	"net/netip"
	"testing"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/tests/testnet"
)

// FuzzCommands runs commands on a context that has one of each object. Each
// must get a reply, a refusal must give its cause, and nothing may outlive the
// connection. The client passes no memory, so no address is ever followed.
func FuzzCommands(f *testing.F) {
	separator := []byte("\xfe\xed")
	room := new([64]uint64)
	srq := abi.CreateSRQCmd{PDHandle: 1, MaxWR: 4, MaxSGE: 1}
	dest := abi.QPDest{DGID: ownAddress.As16(), SGIDIndex: 1, IsGlobal: 1, PortNum: 1}
	qp := (&client{pd: 1}).qpParams(rdma.QPTypeUC)
	group := abi.McastCmd{GID: netip.MustParseAddr("ff0e::1").As16()}
	requests := map[abi.Command]any{
		abi.CmdQueryPort: abi.QueryPortCmd{PortNum: 1}, abi.CmdExQueryDevice: abi.ExQueryDeviceCmd{},
		abi.CmdRegMR:   abi.RegMRCmd{PDHandle: 1, Start: 4096, HCAVA: 4096, Length: 8},
		abi.CmdAllocMW: abi.AllocMWCmd{PDHandle: 1, MWType: 2}, abi.CmdLocateRange: abi.LocateRangeCmd{PDHandle: 1},
		abi.CmdReregMR:     abi.ReregMRCmd{MRHandle: 1, Flags: abi.ReregPD, PDHandle: 1},
		abi.CmdRegSharedMR: abi.RegSharedMRCmd{}, abi.CmdResizeCQ: abi.ResizeCQCmd{CQE: 100},
		abi.CmdCreateCQ:   abi.CreateCQCmd{CQParams: abi.CQParams{CQE: 1, CompChannel: 1}},
		abi.CmdExCreateCQ: abi.ExCreateCQCmd{CQParams: abi.CQParams{CQE: 1, CompChannel: abi.NoCompChannel}},
		abi.CmdCreateSRQ:  srq, abi.CmdCreateXSRQ: abi.CreateXSRQCmd{PDHandle: 1, MaxWR: 4, MaxSGE: 1},
		abi.CmdModifySRQ: abi.ModifySRQCmd{SRQHandle: 1, AttrMask: abi.SRQAttrMaxWR | abi.SRQAttrLimit, MaxWR: 40, SRQLimit: 2},
		abi.CmdQuerySRQ:  abi.ObjectCmd{Handle: 1}, abi.CmdDestroySRQ: abi.ObjectCmd{Handle: 1},
		abi.CmdCreateQP: abi.CreateQPCmd{QPParams: qp}, abi.CmdExCreateQP: abi.ExCreateQPCmd{QPParams: qp},
		abi.CmdModifyQP:    abi.ModifyQPCmd{Dest: dest, QPState: 1, PortNum: 1, AttrMask: uint32(rdma.AttrState | rdma.AttrPort | rdma.AttrPKeyIndex | rdma.AttrQKey)},
		abi.CmdExModifyQP:  abi.ExModifyQPCmd{ModifyQPCmd: abi.ModifyQPCmd{Dest: dest, AttrMask: uint32(rdma.AttrAV)}},
		abi.CmdCreateAH:    abi.CreateAHCmd{PDHandle: 1, DGID: dest.DGID, SGIDIndex: 1, IsGlobal: 1, PortNum: 1},
		abi.CmdAttachMcast: group, abi.CmdDetachMcast: group,
	}
	for cmd := range verbs {
		req, ok := requests[cmd]
		if !ok {
			req = [4]uint32{1} // a handle of 1, or after a response pointer, of 0
		}
		msg := abi.MarshalCommand(cmd, req, room, room)
		f.Add(bytes.Join([][]byte{msg, msg}, separator))
	}

	r := newRig(f, rigConfig{Limits: settings.Limits{ClientRingBytes: 16 << 20}})
	f.Fuzz(func(t *testing.T, commands []byte) {
		c := r.open(t)
		c.mustCreateQP(rdma.QPTypeUD)
		c.must(abi.CmdCreateSRQ, srq, new(abi.CreateSRQResp), new(abi.RxeCreateSRQResp))
		c.must(abi.CmdCreateCompChannel, abi.ResponseCmd{}, new(abi.HandleResp))
		for msg := range bytes.SplitSeq(commands, separator) {
			unanswered := ipc.Leads(msg, abi.CmdJoin) || ipc.Leads(msg, abi.CmdNoteCore)
			if len(msg) == 0 || len(msg) > 2*abi.MaxCommandBytes || unanswered {
				continue
			}
			_, fds, err := c.Exchange(msg)
			ipc.CloseFDs(fds)
			if refusal := new(abi.Error); errors.Is(err, ipc.ErrDisconnected) || errors.As(err, &refusal) && refusal.Text == "" {
				t.Fatalf("command %x: %v", msg, err)
			}
		}
		testnet.Check(t, c.Close())
		r.awaitEmpty(t)
	})
}
