package uverbs

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/internal/rdma"
	"github.com/roced/roced/tests/testnet"
)

func TestFaultsCanNameEveryVerb(t *testing.T) {
	served := map[fault.Verb]bool{}
	for _, v := range verbs {
		served[v.name] = true
	}
	for _, name := range fault.DaemonVerbs {
		if name[:4] == "ibv_" && !served[name] {
			t.Errorf("no command stands for %s", name)
		}
	}
	want := map[abi.ProgramVerb]fault.Verb{
		abi.VerbPostSend: fault.PostSend, abi.VerbPostRecv: fault.PostRecv, abi.VerbPostSRQRecv: fault.PostSRQRecv,
		abi.VerbPollCQ: fault.PollCQ, abi.VerbReqNotifyCQ: fault.ReqNotifyCQ,
	}
	for i, name := range fault.ProgramVerbs {
		if want[abi.ProgramVerb(i)] != name {
			t.Errorf("clients do not know %s by the number %d", name, i)
		}
	}
}

func TestNthCallFailsWithNoEffect(t *testing.T) {
	r := newRig(t, rigConfig{})
	c := r.open(t)
	testnet.Check(t, r.faults.Add(fmt.Sprint("errno=EAGAIN,verb=ibv_create_qp,nth=2,process=", os.Getpid()), "errno=EIO,verb=ibv_create_qp,process=other"))
	first := c.mustCreateQP(rdma.QPTypeRC)
	_, err := c.createQP(rdma.QPTypeRC)
	expectError(t, err, unix.EAGAIN, "injected fault")
	third := c.mustCreateQP(rdma.QPTypeRC)

	testnet.Check(t, r.faults.Add(fmt.Sprint("errno=EBUSY,verb=ibv_destroy_qp,qp=", third.QPN)))
	c.must(abi.CmdDestroyQP, abi.ObjectCmd{Handle: first.QPHandle}, new(abi.DestroyResp))
	expectError(t, c.Call(abi.CmdDestroyQP, abi.ObjectCmd{Handle: third.QPHandle}, new(abi.DestroyResp)), unix.EBUSY, "injected fault")
	if left := r.QPs(); len(left) != 1 || uint32(left[0].Number) != third.QPN {
		t.Errorf("want only QP %d, got %+v", third.QPN, left)
	}
}

func (c *client) startQP(element uint64) abi.CreateQPResp {
	var qp abi.CreateQPResp
	params := c.qpParams(rdma.QPTypeUD)
	params.UserHandle = element
	c.must(abi.CmdCreateQP, abi.CreateQPCmd{QPParams: params}, &qp, new(abi.RxeCreateQPResp))
	c.must(abi.CmdModifyQP, abi.NewModifyQPCmd(qp.QPHandle, &rdma.QPAttr{State: rdma.QPInit}, rdma.AttrState|rdma.AttrPort|rdma.AttrPKeyIndex|rdma.AttrQKey))
	return qp
}

func (c *client) expectState(qp abi.CreateQPResp, want rdma.QPState) {
	c.t.Helper()
	var resp abi.QueryQPResp
	c.must(abi.CmdQueryQP, abi.QueryQPCmd{QPHandle: qp.QPHandle}, &resp)
	if got := rdma.QPState(resp.QPState); got != want || readable(c.async) {
		c.t.Errorf("QP %d is in %v, want %v; another event waits: %v", qp.QPN, got, want, readable(c.async))
	}
}

func TestInjectedEvents(t *testing.T) {
	r := newRig(t, rigConfig{})
	c := r.open(t)
	c.must(abi.CmdCreateSRQ, abi.CreateSRQCmd{UserHandle: 50, PDHandle: c.pd, MaxWR: 1}, new(abi.CreateSRQResp), new(abi.RxeCreateSRQResp))
	spared, named := c.startQP(10), c.startQP(11)

	testnet.Check(t, r.faults.Add(fmt.Sprint("event=QP_ACCESS_ERR,qp=", named.QPN), "event=SRQ_ERR", "event=CQ_ERR", "event=PORT_ERR"))
	c.expectEvent(rdma.EventQPAccessError, 11)
	c.expectEvent(rdma.EventSRQError, 50)
	c.expectEvent(rdma.EventCQError, 0)
	c.expectEvent(rdma.EventPortError, portNumber)
	c.expectState(named, rdma.QPError)

	testnet.Check(t, r.faults.Add("event=QP_FATAL,verb=ibv_modify_qp,nth=1", "event=COMM_EST,verb=ibv_create_qp,nth=1"))
	called := c.startQP(12)
	c.expectEvent(rdma.EventEstablished, 12)
	c.expectEvent(rdma.EventQPFatal, 12)
	c.expectState(called, rdma.QPError)
	c.expectState(spared, rdma.QPInit)
	r.expectLog(t, fmt.Sprintf(`msg="QP failed" qpn=%d pid=%d comm=uverbs.test cause="an injected fault"`, called.QPN, os.Getpid()))

	testnet.Check(t, r.faults.Add("event=DEVICE_FATAL"))
	c.expectEvent(rdma.EventDeviceFatal, 0)
	c.expectState(spared, rdma.QPError)
}

func TestClientsLearnWhichVerbsToAskAbout(t *testing.T) {
	r := newRig(t, rigConfig{})
	doorbells := func() *abi.Doorbells {
		_, fds, err := r.openFile(t, abi.FileVerbs)
		testnet.Check(t, err)
		mem, err := unix.Mmap(fds[0], 0, abi.DoorbellBytes, unix.PROT_READ, unix.MAP_SHARED)
		testnet.Check(t, err)
		t.Cleanup(func() { unix.Munmap(mem) })
		return abi.OpenDoorbells(mem)
	}
	early := doorbells()
	testnet.Check(t, r.faults.Add("errno=ENOMEM,verb=ibv_post_recv,nth=2"))
	for _, bells := range []*abi.Doorbells{early, doorbells()} {
		if !bells.Faulty(abi.VerbPostRecv) || bells.Faulty(abi.VerbPollCQ) {
			t.Error("want only ibv_post_recv to be faulty")
		}
	}
	c := r.open(t)
	for _, want := range []unix.Errno{0, unix.ENOMEM, 0} {
		var resp abi.AskFaultResp
		c.must(abi.CmdAskFault, abi.AskFaultCmd{Verb: abi.VerbPostRecv}, &resp)
		if unix.Errno(resp.Errno) != want {
			t.Errorf("got errno %d, want %d", resp.Errno, want)
		}
	}
	testnet.Check(t, r.faults.Clear(""))
	if early.Faulty(abi.VerbPostRecv) {
		t.Error("a cleared fault is still announced")
	}
}
