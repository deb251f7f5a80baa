package stock

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/roced/roced/internal/lab"
)

const (
	mpiOverUCX       = "--mca pml ucx -x UCX_TLS=rc_verbs,ud_verbs,self"
	mpiOverLibfabric = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs -x FI_UNIVERSE_SIZE=4"
)

func TestOpenMPI(t *testing.T) { runMPI(t, mpiOverUCX) }

// runMPI runs check-mpi with one rank on each of four hosts.
func runMPI(t *testing.T, transport string) {
	const ranks = 4
	program := lab.BuildC(t, "tests/stock/testdata/check-mpi.c", "$(mpicc --showme:compile) $(mpicc --showme:link)")
	sw := lab.NewSwitch(t, lab.Link{})
	var ends []end
	var names []string
	// The agent stands in for ssh.
	agent := "#!/bin/sh\nhost=$1; shift\ncase $host in\n"
	for i := range ranks {
		e := onRoced(sw.AddHost())
		ends, names = append(ends, e), append(names, fmt.Sprint("rank", i))
		agent += fmt.Sprintf("%s) namespace=%s; export ROCED_RUN_DIR=%s;;\n", names[i], e.Name, e.RunDir)
	}
	agent += "esac\nexec ip netns exec $namespace unshare -u sh -c \"hostname $host; $*\"\n"
	agentFile := filepath.Join(lab.Dir(t), "agent")
	lab.Check(t, os.WriteFile(agentFile, []byte(agent), 0o755))

	// mpirun has a host of its own, so that each rank takes its run directory from the agent.
	output := sw.AddHost().Run("env -u ROCED_RUN_DIR mpirun --allow-run-as-root -H", strings.Join(names, ","), "-np", ranks,
		"--mca plm_rsh_agent", agentFile, "--mca plm_rsh_no_tree_spawn 1 --mca if_base_do_not_resolve 1",
		"--mca mpi_yield_when_idle 1 --bind-to none --mca btl self", transport, "rocectl run --", program)
	for i, e := range ends {
		expectOutput(t, output, fmt.Sprintf("ok rank %d of %d", i, ranks))
		// The largest all-to-all alone brings each rank 3 MiB, in packets of 1 KiB.
		if got := e.node.Counter("rcvd_pkts"); got < 3<<10 {
			t.Errorf("rank %d's roced received %d packets, too few to have carried the messages", i, got)
		}
	}
	expectNoClients(t, ends...)
}
