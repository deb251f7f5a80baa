package stock

import (
	"fmt"
	"maps"
	"math/big"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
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
	checkPathMessages(t, a.Host, file, b.Addr6, a.Addr6)
}

// cmFields cuts a CM message up as the kernel's own header does, since tshark reads a LAP or an APR only as far as its MAD header.
func cmFields(t *testing.T, message string, data []byte) map[string]string {
	header, err := os.ReadFile(testnet.Path(t, "build/tools/ibta_vol1_c12.h")) // make test-setup puts it there
	testnet.Check(t, err)
	declaration := regexp.MustCompile(`#define CM_` + message + `_(\w+)[\s\\]+CM_FIELD(\w+)\(struct \w+, (\d+), (\d+)(?:, (\d+))?`)
	fields := map[string]string{}
	for _, m := range declaration.FindAllStringSubmatch(string(header), -1) {
		number := func(i int) uint {
			n, _ := strconv.Atoi(m[i])
			return uint(n)
		}
		first, width := 8*number(3), number(4)
		if m[2] == "_BLOC" {
			first, width = first+number(4), number(5)
		}
		value := new(big.Int).SetBytes(data)
		value.Rsh(value, 8*uint(len(data))-first-width)
		fields[m[1]] = value.Mod(value, new(big.Int).Lsh(big.NewInt(1), width)).Text(16)
	}
	return fields
}

// checkPathMessages holds the two LAPs and their APRs to what tshark reads in the connection's REP. The client's first path leads back to itself.
func checkPathMessages(t *testing.T, h *testnet.Host, file string, client, server netip.Addr) {
	var clientID, serverID, serverQP uint32
	_, err := fmt.Sscan(dissect(h, file, "infiniband.cm.rep", "cm.rep.remotecommid", "cm.rep", "cm.rep.localqpn"), &clientID, &serverID, &serverQP)
	testnet.Check(t, err)
	text := func(value any) string { return strings.TrimLeft(fmt.Sprintf("%x", value), "0") }
	lap := func(to netip.Addr) map[string]string {
		return map[string]string{
			"LOCAL_COMM_ID": text(clientID), "REMOTE_COMM_ID": text(serverID), "REMOTE_QPN_EECN": text(serverQP), "REMOTE_CM_RESPONSE_TIMEOUT": text(20),
			"ALTERNATE_LOCAL_PORT_LID": "ffff", "ALTERNATE_REMOTE_PORT_LID": "ffff",
			"ALTERNATE_LOCAL_PORT_GID": text(client.As16()), "ALTERNATE_REMOTE_PORT_GID": text(to.As16()),
			"ALTERNATE_FLOW_LABEL": "12345", "ALTERNATE_TRAFFIC_CLASS": "68", "ALTERNATE_HOP_LIMIT": text(64), "ALTERNATE_LOCAL_ACK_TIMEOUT": text(17),
			"ALTERNATE_PACKET_RATE": "0", "ALTERNATE_SL": "0", "ALTERNATE_SUBNET_LOCAL": "0", "PRIVATE_DATA": "0",
		}
	}
	apr := func(status string) map[string]string {
		return map[string]string{
			"LOCAL_COMM_ID": text(serverID), "REMOTE_COMM_ID": text(clientID), "AR_STATUS": status,
			"ADDITIONAL_INFORMATION_LENGTH": "0", "ADDITIONAL_INFORMATION": "0", "PRIVATE_DATA": "0",
		}
	}
	const invalidGID, loaded = "8", "0"
	want := []map[string]string{lap(client), apr(invalidGID), lap(server), apr(loaded)}

	const cmSends = "infiniband.mad.mgmtclass == 7 && infiniband.mad.classversion == 2 && infiniband.mad.method == 3"
	lines := slices.Collect(strings.Lines(dissect(h, file, cmSends+" && infiniband.mad.attributeid >= 0x19", "mad.attributeid", "mad.transactionid", "mad.data")))
	if len(lines) != len(want) {
		t.Fatalf("want two LAPs and two APRs, and got %q", lines)
	}
	var transactions [4]string
	for i, line := range lines {
		var attribute int
		var data []byte
		_, err := fmt.Sscanf(line, "%v %s %x", &attribute, &transactions[i], &data)
		testnet.Check(t, err)
		message := map[int]string{0x19: "LAP", 0x1a: "APR"}[attribute]
		if got := cmFields(t, message, data); !maps.Equal(got, want[i]) {
			t.Errorf("message %d, a %s, has\n%v, want\n%v", i, message, got, want[i])
		}
	}
	if transactions[0] != transactions[1] || transactions[2] != transactions[3] || transactions[0] == transactions[2] {
		t.Errorf("each APR must have its LAP's transaction ID, and they are %v", transactions)
	}
}
