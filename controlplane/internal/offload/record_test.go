package offload

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"testing"
	"testing/fstest"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/controlplane/internal/nldev"
	"github.com/roced/roced/tests/testnet"
)

// The recording holds the replies of Linux 6.12 for one rxe device, with one
// rping connection open. To make it again: go test -run TestRecording -record.
const (
	recordingFile = "testdata/rxe-replies.json"
	listingFile   = "testdata/rxe-rdma.txt" // what iproute2 made of the same state
)

var record = flag.Bool("record", false, "record "+recordingFile+" in a guest")

func TestMain(m *testing.M) { testnet.Main(m) }

// recording has the messages of each reply, by request.
type recording map[string][][]byte

func (r request) key() string { return fmt.Sprintf("command %d port %d", r.command, r.port) }

var recorder = testnet.Program("record", func([]string) error {
	replies := recording{}
	k := System()
	k.execute = func(r request) (_ [][]byte, err error) {
		replies[r.key()], err = execute(r)
		return replies[r.key()], err
	}
	ports, err := k.Ports()
	if err != nil {
		return err
	}
	_, _ = k.Counters(ports[0]) // the tests show whether these worked
	_, _ = k.QPs(ports[0])
	_, _ = k.Usage(ports[0])
	out := json.NewEncoder(os.Stdout)
	out.SetIndent("", " ")
	return out.Encode(replies)
})

func TestRecording(t *testing.T) {
	if *record {
		g := testnet.NewGuest(t, testnet.VM{}, testnet.Link{})
		g.Start("exec rping -s -P -a", g.Addr4)
		g.Run("until rdma resource show cm_id | grep -q LISTEN; do sleep .1; done")
		client := g.Start("exec stdbuf -oL rping -c -v -a", g.Addr4)
		client.Expect("ping data")
		client.Signal(unix.SIGSTOP)
		testnet.Check(t, os.WriteFile(recordingFile, []byte(g.Run("sleep 2;", recorder)), 0o644))
		testnet.Check(t, os.WriteFile(listingFile, []byte(g.Run("for kind in qp cm_id mr; do rdma resource show $kind; done; rdma statistic show")), 0o644))
	}
	if ports, err := recorded(t).kernel().Ports(); err != nil || len(ports) != 1 || ports[0].String() != "rxe0 (rxe)" {
		t.Errorf("got %+v, %v", ports, err)
	}
}

func recorded(t testing.TB) recording {
	data, err := os.ReadFile(recordingFile)
	testnet.Check(t, err)
	var r recording
	testnet.Check(t, json.Unmarshal(data, &r))
	return r
}

func (r recording) kernel() Kernel {
	return Kernel{sysfs: fstest.MapFS{}, execute: func(req request) ([][]byte, error) {
		messages, ok := r[req.key()]
		if !ok {
			return nil, unix.EINVAL
		}
		return messages, nil
	}}
}

// set replaces an attribute in the reply to a command, or removes it if value is nil.
func (r recording) set(command int, number uint16, value []byte) {
	messages := r[request{command: command}.key()]
	for i, m := range messages {
		messages[i] = nil
		nldev.Each(m, func(n uint16, v []byte) {
			if n == number {
				v = value
			}
			if v != nil {
				messages[i] = append(messages[i], nl.NewRtAttr(int(n), v).Serialize()...)
			}
		})
	}
}
