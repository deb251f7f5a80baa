package stock

import (
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// The guest's kernel has udmabuf, whose pages the daemon has to map itself.
func TestUdmabuf(t *testing.T) {
	program := testnet.BuildC(t, "tests/stock/testdata/check-udmabuf.c", "-libverbs")
	allocator := testnet.BuildC(t, "tests/stock/testdata/pyverbs-udmabuf.c", "-shared -fPIC")
	testnet.Product(t)
	guest := testnet.NewGuest(t, testnet.VM{}, testnet.Link{})
	expectOutput(t, guest.Run("rocectl lab --", program, "udmabuf"), "ok udmabuf")

	// The tests of pyverbs that skip on most hosts, for want of a GPU or of huge pages.
	guest.Run("echo 64 >/proc/sys/vm/nr_hugepages")
	output := guest.Run("LD_PRELOAD="+allocator, "rocectl lab --", pyverbs(t, guest), "test_mr.DmaBufMRTest test_mr.DmaBufTestCase",
		"test_parent_domain.ParentDomainTrafficTest.test_huge_page_traffic")
	if len(pyverbsPassed(t, output, ".")) == 0 {
		t.Errorf("pyverbs ran no test:\n%s", output)
	}
}
