package reliability_test

import (
	"bytes"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// A setup is a way to run a daemon.
type setup struct {
	mode    string
	workers int
	// A service is another user than its clients, so it copies through their /proc/self/mem.
	// Otherwise the daemon copies with process_vm_readv and process_vm_writev.
	service bool
}

// setups has every pair of a mode, a number of workers and a way to copy.
var setups = []setup{
	{"generic", 1, false}, {"generic", 3, true},
	{"native", 3, false}, {"native", 1, true},
	{"off", 1, false}, {"off", 3, true},
}

func (s setup) start(h *testnet.Host) *testnet.Node {
	flags := fmt.Sprint("--xdp-mode ", s.mode, " --workers ", s.workers)
	if s.service {
		return h.RocedAsService("", flags)
	}
	return h.Roced(flags)
}

func (s setup) pair(t *testing.T) (a, b *testnet.Host) {
	a, b = testnet.Pair(t, testnet.Link{})
	s.start(a)
	s.start(b)
	return a, b
}

func (s setup) String() string {
	return fmt.Sprintf("%s,workers=%d,service=%t", s.mode, s.workers, s.service)
}

func inEachSetup(t *testing.T, test func(t *testing.T, a, b *testnet.Host)) {
	for _, s := range setups {
		t.Run(s.String(), func(t *testing.T) {
			a, b := s.pair(t)
			test(t, a, b)
		})
	}
}

// settle is the time that a test gives to something that must not happen.
const settle = 100 * time.Millisecond

// givingBack lists the puppet's commands after which its memory is its own again.
var givingBack = []string{"destroy", "reset", "flush", "deregister"}

const peersByte = 'p'

// stallWrite makes the peer fill the puppet's region by SENDs or WRITEs, and waits until the copy stalls.
func (s *stalledPuppet) stallWrite(op verbs.Op) {
	s.t.Helper()
	s.do("receive")
	copy(s.peerMemory.Bytes(), bytes.Repeat([]byte{peersByte}, bulkSize))
	for i := range puppetMessages {
		local, remote := s.peerMemory.SGE(0, puppetMessageSize), s.region.Add(i*puppetMessageSize)
		testnet.Check(s.t, s.peer.PostSend(verbs.SendWR{ID: uint64(i), Op: op, Local: local, Remote: remote}))
	}
	s.awaitParked()
}

// stallRead makes the puppet send its region, and waits until the copy stalls.
func (s *stalledPuppet) stallRead() {
	s.t.Helper()
	for i := range puppetMessages {
		testnet.Check(s.t, s.peer.PostRecv(verbs.RecvWR{Local: s.peerMemory.SGE(i*puppetMessageSize, puppetMessageSize)}))
	}
	s.do("send")
	s.awaitParked()
}

// expectDelivery waits for n more of stallWrite's messages to succeed, and checks that all are in place.
func (s *stalledPuppet) expectDelivery(n int) {
	s.t.Helper()
	for range n {
		_, err := s.peer.SendCQ().Next(patience(s.t))
		testnet.Check(s.t, err)
	}
	s.expectAll(peersByte)
}

func TestMemoryIsNotTouchedOnceGivenBack(t *testing.T) {
	inEachSetup(t, func(t *testing.T, a, b *testnet.Host) {
		for _, command := range givingBack {
			t.Run(command, func(t *testing.T) {
				receiver, sender := startStalledPuppet(t, a, b), startStalledPuppet(t, a, b)
				both := []*stalledPuppet{receiver, sender}
				receiver.stallWrite(verbs.OpSend)
				sender.stallRead()
				for _, p := range both {
					p.begin(command)
				}
				time.Sleep(settle)
				for _, p := range both {
					p.release()
					p.expect(0)
				}
				time.Sleep(settle / 2)
				receiver.expectAll(reused)
				if bytes.IndexByte(sender.peerMemory.Bytes(), reused) >= 0 {
					t.Error("the peer received what the sender stored after the call had returned")
				}
			})
		}
	})
}

// The calls wait 5 s, so all of them wait at once.
func TestGivingBackTimesOutAndCanBeRepeated(t *testing.T) {
	var puppets []*stalledPuppet
	for _, s := range setups[:2] {
		a, b := s.pair(t)
		for _, command := range givingBack {
			p := startStalledPuppet(t, a, b)
			p.stallWrite(verbs.OpSend)
			p.begin(command)
			puppets = append(puppets, p)
		}
	}
	for _, p := range puppets {
		p.expect(int(syscall.ETIMEDOUT))
	}
	for _, p := range puppets {
		command := p.command
		if command == "deregister" {
			p.begin(command) // while the copy still stalls
			time.Sleep(settle)
			p.release()
		} else {
			p.release()
			p.expectDelivery(puppetMessages) // so the QP is as it was
			p.begin(command)
		}
		p.expect(0)
		time.Sleep(settle / 2)
		p.expectAll(reused)
	}
}

func TestNothingIsAcknowledgedBeforeItIsPlaced(t *testing.T) {
	inEachSetup(t, func(t *testing.T, a, b *testnet.Host) {
		for _, op := range []verbs.Op{verbs.OpWrite, verbs.OpSend} {
			t.Run(op.String(), func(t *testing.T) {
				p, done := startStalledPuppet(t, a, b), 0
				expectNoACK := func(when string) {
					time.Sleep(settle)
					done += must(p.peer.SendCQ().Poll(make([]verbs.Completion, puppetMessages)))
					if done > 1 {
						t.Fatalf("%s, %d messages have completed, though the second is not in place", when, done)
					}
				}
				p.stallWrite(op)
				expectNoACK("during the copy")
				p.begin("modify")
				expectNoACK("after ibv_modify_qp")
				p.release()
				p.expect(0)
				p.expectDelivery(puppetMessages - done)
			})
		}
	})
}
