package stock

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// The recipes of docs/mpi.md.
const (
	openMPIOverUCX       = "--mca pml ucx --mca osc sm,ucx --mca btl self -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_FENCE_MODE=weak"
	openMPIOverLibfabric = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs -x FI_UNIVERSE_SIZE=4"
	oneSidedOfOpenMPI4   = " --mca osc sm,pt2pt --mca btl self"
	oneSidedOfOpenMPI5   = " --mca osc sm,rdma --mca btl self,uct --mca btl_uct_memory_domains rxe_roced0"
	mpichOverUCX         = "-genv MPIR_CVAR_CH4_NETMOD ucx -genv UCX_TLS rc_verbs,ud_verbs,self -genv UCX_FENCE_MODE weak"
	mpichOverLibfabric   = "-genv MPIR_CVAR_CH4_NETMOD ofi -genv FI_PROVIDER 'verbs;ofi_rxm' -genv FI_UNIVERSE_SIZE 4"
)

const checkMPI = "tests/stock/testdata/check-mpi.c"

func TestOpenMPI(t *testing.T) {
	runMPI(t, testnet.NewHost(t), testnet.BuildMPI(t, checkMPI), openMPIOverUCX)
}

// runMPI runs check-mpi with one rank on each of a lab's four hosts. A recipe must do without
// the transports that the lab would choose; with none, those are what is tested.
func runMPI(t *testing.T, host *testnet.Host, program, recipe string, labFlags ...string) {
	const ranks = 4
	testnet.Product(t)
	script := fmt.Sprintf("mpirun -n %d %s", ranks, recipe)
	if recipe != "" {
		script = "unset OMPI_MCA_{pml,osc} ${!OMPI_MCA_opal_common_@} ${!UCX_@} ${!FI_@}; " + script + " rocectl run --"
	}
	script += fmt.Sprintf(" %s one-sided; for i in {1..%d}; do rocectl lab exec h$i -- rocectl stat; done", program, ranks)
	output := host.In(t).Run("rocectl lab --hosts", ranks, strings.Join(labFlags, " "), "-- bash -ec", testnet.Quote(script))
	judgeFindings(t, output)
	counts := regexp.MustCompile(` rcvd_pkts +(\d+)`).FindAllStringSubmatch(output, -1)
	if len(counts) != ranks {
		t.Fatalf("want the counters of %d hosts:\n%s", ranks, output)
	}
	for i, count := range counts {
		expectOutput(t, output, fmt.Sprintf("ok rank %d of %d", i, ranks))
		// The largest all-to-all, put and get alone bring each rank 5 MiB, in packets of 4 KiB.
		if got, _ := strconv.Atoi(count[1]); got < 5<<8 {
			t.Errorf("rank %d's roced received %d packets, too few to have carried the messages", i, got)
		}
	}
}
