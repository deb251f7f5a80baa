package stock

import (
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// The guest's kernel has udmabuf, whose pages the daemon has to map itself.
func TestUdmabuf(t *testing.T) {
	program := testnet.BuildC(t, "tests/stock/testdata/check-udmabuf.c", "-libverbs")
	testnet.Product(t)
	guest := testnet.NewGuest(t, testnet.VM{}, testnet.Link{})
	expectOutput(t, guest.Run("rocectl lab --", program, "udmabuf"), "ok udmabuf")
}
