package testnet_test

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

func TestHostsReachEachOther(t *testing.T) {
	a, _, b := testnet.Routed(t, testnet.Link{MTU: 4200, Queues: 2})
	a.Run("ping -c1 -w30 -Mdo -s4000", b.Addr4, "; ping -c1 -w30", b.Addr6)
	if out, status := a.Try("echo seen; false; echo unseen"); out != "seen\n" || status != 1 {
		t.Errorf("a failing script gave %q and status %d", out, status)
	}
}

func TestSwitchLosesAndCaptures(t *testing.T) {
	sw := testnet.NewSwitch(t, testnet.Link{Cut: true})
	a, b := sw.AddHost(), sw.AddHost()
	a.Run("ping -c1 -w30", b.Addr4)
	stop := sw.Capture(b.Port)
	sw.Lose(0.5)
	a.Do(func() {
		conn, err := net.ListenUDP("udp4", nil)
		testnet.Check(t, err)
		defer conn.Close()
		for range 200 {
			_, err := conn.WriteToUDP(make([]byte, 16), &net.UDPAddr{IP: b.Addr4.AsSlice(), Port: 4791})
			testnet.Check(t, err)
		}
	})
	out, status := sw.Try(testnet.Quote(testnet.Path(t, "tests/tools/roce-dump")), stop())
	lost, crossed := sw.Hits(), strings.Count(out, "BAD-ICRC")
	if lost < 50 || crossed < 50 || lost+crossed != 200 || status != 1 {
		t.Errorf("of 200 packets with no ICRC, %d were lost and %d listed as bad, with status %d", lost, crossed, status)
	}
}

var doomedTest = testnet.Program("doomed", func([]string) error {
	h := testnet.NewHost(new(testing.T))
	fmt.Println(h.Name, h.Start("sleep 600").PID, h.RunDir)
	time.Sleep(testnet.Patience)
	return nil
})

func TestNothingOutlivesAKilledTest(t *testing.T) {
	test := testnet.NewHost(t).Start("nsenter --mount=/proc/$PPID/ns/mnt", doomedTest)
	left := test.Expect(`(\S+) (\d+) (\S+)\n`)
	paths := []string{filepath.Join("/run/netns", left[1]), "/proc/" + left[2] + "/ns/net", left[3]}
	for _, path := range paths {
		_, err := os.Stat(path)
		testnet.Check(t, err)
	}
	test.Kill()
	for _, path := range paths {
		testnet.Eventually(t, path+" to go", func() bool {
			_, err := os.Stat(path)
			return err != nil
		})
	}
}

func TestRoceDumpListsTheCaptures(t *testing.T) {
	dump := exec.Command("bash", "-c", "LC_ALL=C; ../tools/roce-dump *.pcap | diff - packets.txt")
	dump.Dir = testnet.Path(t, "tests/captures")
	if out, err := dump.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}
