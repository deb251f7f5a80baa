package stock

import (
	"regexp"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func TestTransferSurvivesTheCutOfItsPath(t *testing.T) {
	program := testnet.BuildC(t, "tests/stock/testdata/migrate.c", "-libverbs", "-lrdmacm")
	a, b := rocedPair(t, testnet.Link{})
	file := testnet.Dir(t) + "/cm.pcapng"
	capture := a.Start("rocectl capture --count 7 --qp 1 -w", file) // the connection's three messages, and two LAPs with their APRs
	capture.Expect("(?i)captur")
	server := a.start(program, "server", a.Addr4, a.Addr6, b.Addr6)
	server.Expect("listening")
	client := b.start(program, "client", a.Addr4, b.Addr6, a.Addr6)
	server.Expect("flowing")
	a.Run("rocectl fault add partition,peer=" + b.Addr4.String())
	sent := regexp.MustCompile(`\d+ messages`).FindString(finish(t, client))
	expectOutput(t, finish(t, server), `(?m)^`+sent+`$`)
	capture.Wait()
	expectOutput(t, a.Run("tshark -r", file, "-T fields -e infiniband.mad.attributeid 2>/dev/null"), `(?s)0x0019.*0x001a`)
}
