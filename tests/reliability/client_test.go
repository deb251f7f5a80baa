package reliability_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/ipc"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// A card is what one process tells another, so that it can connect and write.
type card struct {
	verbs.Endpoint
	Region verbs.Remote
}

// A client is a process with a connected QP and a region of private memory.
type client struct {
	qp     *verbs.QP
	memory []byte
	region *verbs.Region
	peer   card
	args   []string // for its habit
}

// habits are what a client does once it is connected. It prints "ready" when the test can go on.
var habits = map[string]func(*client) error{
	"write":       (*client).write,
	"unmap":       func(c *client) error { return ready(unix.Munmap(c.memory)) },
	"block":       func(*client) error { return ready(nil) }, // its memory was mapped over before it was registered
	"block-later": func(c *client) error { return ready(mapSilentFile(c.memory)) },
	"echo":        (*client).echo,
	"scribble":    (*client).scribble,
	"deaf":        (*client).neverRead,
}

func ready(err error) error {
	if err == nil {
		fmt.Println("ready")
	}
	return err
}

var clientProgram = testnet.Program("client", func(args []string) error {
	c := &client{args: args[2:], memory: must(unix.Mmap(-1, 0, bulkSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))}
	access := allAccess
	if args[0] == "block" {
		access |= verbs.AccessOnDemand // else the registration itself would wait for the pages
		if err := mapSilentFile(c.memory); err != nil {
			return err
		}
	}
	pd := must(must(verbs.Open("")).AllocPD())
	c.qp, c.region = must(pd.CreateQP(verbs.QPConfig{})), must(pd.Register(c.memory, access))
	if err := json.Unmarshal([]byte(args[1]), &c.peer); err != nil {
		return err
	}
	// The test may be slow to connect its end. The kernel's QP waits anyway: to it, 7 retries mean any number.
	patient := func(a *verbs.QPAttr) {
		if !pd.Device().Info().Hardware {
			a.Timeout = 20
		}
	}
	if err := c.qp.Connect(c.peer.Endpoint, patient); err != nil {
		return err
	}
	fmt.Printf("%s\n", must(json.Marshal(card{must(c.qp.Endpoint()), c.region.Remote(0)})))
	if err := habits[args[0]](c); err != nil {
		return err
	}
	time.Sleep(testnet.Patience)
	return nil
})

// startClient starts a client in h, and returns a QP of pd that is connected to it, and its region.
func startClient(t testnet.T, h *testnet.Host, habit string, pd *verbs.PD, args ...any) (*testnet.Proc, *verbs.QP, verbs.Remote) {
	t.Helper()
	qp := must(pd.CreateQP(verbs.QPConfig{}))
	ours := card{must(qp.Endpoint()), must(pd.Alloc(bulkSize, allAccess)).Remote(0)}
	proc := h.In(t).Start(clientProgram, habit, testnet.Quote(string(must(json.Marshal(ours)))), fmt.Sprint(args...))
	var theirs card
	testnet.Check(t, json.Unmarshal([]byte(proc.Expect(`\{.*\}\n`)[0]), &theirs))
	testnet.Check(t, qp.Connect(theirs.Endpoint))
	proc.Expect("ready")
	return proc, qp, theirs.Region
}

func (c *client) request() verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpWrite, Local: c.region.SGE(0, bulkSize), Remote: c.peer.Region}
}

func (c *client) write() error {
	for i := range 1 << 22 {
		if err := do(context.Background(), c.qp, c.request()); err != nil {
			return err
		}
		if i == 10 {
			fmt.Println("ready")
		}
	}
	return nil
}

func (c *client) echo() error {
	fmt.Println("ready")
	if err := echoes(context.Background(), c.qp, c.peer.Region, must(strconv.Atoi(c.args[0]))); err != nil {
		return err
	}
	fmt.Println("verified")
	return nil
}

// scribble writes random bytes over rings and doorbells that are in use, with new QPs each time.
func (c *client) scribble() error {
	self := must(os.OpenFile("/proc/self/mem", os.O_RDWR, 0))
	rng := rand.New(rand.NewPCG(5, 6))
	for range 100 {
		device := must(verbs.Open(""))
		pd := must(device.AllocPD())
		region := must(pd.Alloc(bulkSize, allAccess))
		small := verbs.QPConfig{Caps: verbs.QPCaps{MaxSendWR: 15, MaxRecvWR: 15}}
		from, to := must(pd.CreateQP(small)), must(pd.CreateQP(small))
		_, _ = from.Connect(must(to.Endpoint())), to.Connect(must(from.Endpoint()))
		for i := range 15 {
			_ = to.PostRecv(verbs.RecvWR{Local: region.SGE(0, bulkSize)})
			_ = from.PostSend(verbs.SendWR{Op: verbs.Op(i % 8), Local: region.SGE(0, 8<<(i%14)), Remote: region.Remote(0)})
		}
		for _, page := range ringPages(self) {
			for range 1 << rng.IntN(8) {
				junk := flowSource[rng.IntN(1<<16):][:1<<rng.IntN(7)]
				_, _ = self.WriteAt(junk, page+rng.Int64N(int64(os.Getpagesize())-64))
			}
		}
		_ = from.PostSend(verbs.SendWR{}) // rings the doorbell, if the ring still seems to have room
		time.Sleep(2 * time.Millisecond)
		if err := device.Close(); err != nil {
			return err
		}
	}
	return ready(nil)
}

// ringPages finds the pages in use of the rings and doorbells that this process shares with roced.
func ringPages(self *os.File) (pages []int64) {
	page := make([]byte, os.Getpagesize())
	for line := range strings.Lines(string(must(os.ReadFile("/proc/self/maps")))) {
		var at, end int64
		if _, err := fmt.Sscanf(line, "%x-%x", &at, &end); err != nil || !strings.Contains(line, "roced-rings") {
			continue
		}
		for ; at < end; at += int64(len(page)) {
			if _, err := self.ReadAt(page, at); err != nil {
				break // a mapping may reach past the end of the file
			}
			if bytes.Count(page, []byte{0}) < len(page) {
				pages = append(pages, at)
			}
		}
	}
	if len(pages) == 0 {
		panic("no mapping of a ring file")
	}
	return pages
}

// neverRead sends commands until the socket is full, and reads no reply.
func (*client) neverRead() error {
	address := &net.UnixAddr{Name: filepath.Join(os.Getenv(abi.RunDirEnv), abi.SocketName)}
	for range 8 {
		socket := must(net.DialUnix("unixpacket", nil, address))
		if _, _, err := ipc.Open(socket, ipc.Options{Kind: abi.FileList}); err != nil {
			return err
		}
		err := socket.SetWriteDeadline(time.Now().Add(50 * time.Millisecond))
		for err == nil {
			err = ipc.WriteMessage(socket, abi.MarshalCommand(abi.CmdListDevices, nil))
		}
		deafSockets = append(deafSockets, socket)
	}
	return ready(nil)
}

// deafSockets keeps the garbage collector from closing them.
var deafSockets []*net.UnixConn
