package reliability_test

import (
	"fmt"
	"io"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// The puppet's messages, and what its ordinary pages hold before and after it has got them back.
const (
	puppetMessages, puppetMessageSize = 4, 16 << 10
	original, reused                  = 'o', 'r'
)

// A puppet is a running testdata/puppet.c, and the QP that is its peer.
type puppet struct {
	t       *testing.T
	in      io.Writer
	out     *os.File
	command string // the last one

	region     verbs.Remote
	peer       *verbs.QP
	peerMemory *verbs.Region
}

// startPuppet starts a puppet in b, with its peer in a. Of its region's size, length bytes at
// offset are those of a file from openSlowFile.
func startPuppet(t *testing.T, a, b *testnet.Host, size, offset, length int, onRead func(answer func())) *puppet {
	t.Helper()
	program := testnet.BuildC(t, "tests/reliability/testdata/puppet.c", "-libverbs")
	file := openSlowFile(onRead)
	defer file.Close()
	out, childOut, err := os.Pipe()
	testnet.Check(t, err)
	defer childOut.Close()
	cmd := b.Command("rocectl", "run", "--", program, fmt.Sprint(size), fmt.Sprint(offset), fmt.Sprint(length))
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = childOut, os.Stderr, []*os.File{file}
	p := &puppet{t: t, in: must(cmd.StdinPipe()), out: out, command: "start"}
	testnet.Check(t, cmd.Start())
	t.Cleanup(func() {
		_, _, _ = cmd.Process.Kill(), cmd.Wait(), out.Close()
	})

	var qpn uint32
	p.scan(&qpn, &p.region.Key, &p.region.Addr)
	pd := open(t, a)
	p.peer, p.peerMemory = must(pd.CreateQP(verbs.QPConfig{})), must(pd.Alloc(bulkSize, allAccess))
	p.do(fmt.Sprintf("connect ::ffff:%v %d", a.Addr4, p.peer.Number()))
	testnet.Check(t, p.peer.Connect(verbs.Endpoint{Addr: b.Addr4, QP: qpn, MTU: 1024, MaxReads: 4}, patient,
		func(attr *verbs.QPAttr) { attr.SendPSN = 0 }))
	return p
}

// patient lets a QP wait 4 s for each ACK.
func patient(attr *verbs.QPAttr) { attr.Timeout = 20 }

func (p *puppet) scan(values ...any) {
	p.t.Helper()
	testnet.Check(p.t, p.out.SetReadDeadline(time.Now().Add(testnet.Patience)))
	if _, err := fmt.Fscanln(p.out, values...); err != nil {
		p.t.Fatalf("the puppet did not answer %q: %v", p.command, err)
	}
}

// begin gives a command, and does not wait for its result.
func (p *puppet) begin(command string) {
	p.t.Helper()
	p.command = command
	_, err := fmt.Fprintln(p.in, command)
	testnet.Check(p.t, err)
}

func (p *puppet) expect(want int) {
	p.t.Helper()
	var got int
	p.scan(&got)
	if got != want {
		p.t.Fatalf("%q gave %d, want %d", p.command, got, want)
	}
}

func (p *puppet) do(command string) {
	p.t.Helper()
	p.begin(command)
	p.expect(0)
}

// A stalledPuppet has one page that blocks until release. Its second message starts with that page.
type stalledPuppet struct {
	*puppet
	host    *testnet.Host
	touched chan struct{}
	release func()
}

const stalledOffset = puppetMessageSize

// ordinaryBytes is the number of a stalledPuppet's bytes that do not block.
var ordinaryBytes = puppetMessages*puppetMessageSize - os.Getpagesize()

func startStalledPuppet(t *testing.T, a, b *testnet.Host) *stalledPuppet {
	t.Helper()
	released := make(chan struct{})
	s := &stalledPuppet{host: b.In(t), touched: make(chan struct{}), release: sync.OnceFunc(func() { close(released) })}
	touch := sync.OnceFunc(func() { close(s.touched) })
	s.puppet = startPuppet(t, a, b, puppetMessages*puppetMessageSize, stalledOffset, os.Getpagesize(), func(answer func()) {
		touch()
		<-released
		answer()
	})
	t.Cleanup(s.release)
	return s
}

func (s *stalledPuppet) awaitStall() {
	s.t.Helper()
	select {
	case <-s.touched:
	case <-time.After(testnet.Patience):
		s.t.Fatal("nothing touched the page that blocks")
	}
}

// awaitParked goes on to wait until the workers answer again, so that the next call meets a copy that is under way.
func (s *stalledPuppet) awaitParked() {
	s.t.Helper()
	s.awaitStall()
	s.host.Run("rocectl qp")
}

// expectAll checks that every ordinary page holds nothing but one value.
func (s *stalledPuppet) expectAll(value byte) {
	s.t.Helper()
	s.begin("count " + string(value))
	s.expect(ordinaryBytes)
}
