package testnet

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// MPIRun returns the start of an mpirun command that puts one rank on each of the hosts.
// The ranks have different host names, so MPI does not join them through shared memory.
func MPIRun(t T, hosts ...*Host) string {
	t.Helper()
	var names []string
	// The agent stands in for ssh.
	agent := "#!/bin/sh\nhost=$1; shift\ncase $host in\n"
	for i, h := range hosts {
		names = append(names, fmt.Sprint("rank", i))
		agent += fmt.Sprintf("%s) namespace=%s; export ROCED_RUN_DIR=%s;;\n", names[i], h.Name, h.RunDir)
	}
	agent += "esac\nexec ip netns exec $namespace unshare -u sh -c \"hostname $host; $*\"\n"
	file := filepath.Join(Dir(t), "agent")
	Check(t, os.WriteFile(file, []byte(agent), 0o755))
	return fmt.Sprintf("env -u ROCED_RUN_DIR mpirun --allow-run-as-root -H %s -np %d --mca plm_rsh_agent %s"+
		" --mca plm_rsh_no_tree_spawn 1 --mca if_base_do_not_resolve 1 --mca mpi_yield_when_idle 1 --bind-to none",
		strings.Join(names, ","), len(hosts), file)
}
