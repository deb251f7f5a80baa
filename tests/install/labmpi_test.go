package install

import (
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// The lab is in a batch job, whose nodes and launcher MPI must not take.
func TestLabYieldsToMPIFlags(t *testing.T) {
	h, work := machine(t)
	const job = "env SLURM_JOBID=1 SLURM_JOB_ID=1 SLURM_NODELIST=node7 SLURM_JOB_NODELIST=node7 SLURM_TASKS_PER_NODE=2 SLURM_JOB_CPUS_PER_NODE=2"
	script := `echo job $SLURM_JOB_ID; printf 'rank 0=h2 slot=0\nrank 1=h2 slot=0\n' >ranks; printf 'h1 slots=2\nh2 slots=1\n' >hosts
		printf '#!/bin/sh\necho $OMPI_COMM_WORLD_RANK $(hostname)' >where; chmod +x where`
	var want []string
	for flags, hosts := range map[string]string{
		"-n 3 ./where -N 1":                    "h1 h2 h1",
		"-n 4 --host h1:2,h2:2 ./where":        "h1 h1 h2 h2",
		"-n 2 --host 192.0.2.2 ./where":        "h2 h2",
		"-n 3 --hostfile hosts ./where":        "h1 h1 h2",
		"-n 2 --rankfile ranks ./where":        "h2 h2",
		"--mca pml ob1 -N 2 ./where":           "h1 h1 h2 h2",
		"-n 1 --nooversubscribe ./where":       "h1",
		"-n 2 --map-by ppr:2:node ./where":     "h1 h1",
		"-n 1 --bind-to core sh -c ./where -N": "h1",
	} {
		script += "\necho '" + flags + ":' $(mpirun " + flags + " | sort -n | cut -d ' ' -f 2)"
		want = append(want, "^"+strings.ReplaceAll(flags, ".", `\.`)+": "+hosts+"$")
	}
	// UCX is not loaded beside libfabric, whose cache would then keep stale regions.
	script += `
		osc() { "$@" -n 1 sh -c 'echo "[$OMPI_MCA_osc]"'; }
		echo osc $(osc mpirun) $(osc mpirun --mca pml cm) $(osc env OMPI_MCA_pml=cm mpirun)`
	want = append(want, `^osc \[sm,ucx\] \[\] \[\]$`)
	matches(t, h.Run("cd", work, ";", asUser, job, inLab("--hosts 2", script)), append(want, `^job 1$`)...)
}

func TestLabCarriesTheFlowLabel(t *testing.T) {
	h, _ := machine(t)
	program := testnet.BuildC(t, "tests/install/testdata/flow-label.c", "-libverbs")
	script := "rocectl lab exec h2 -- " + program + " | { read qp; " + program + " 2001:db8::2 $qp; }"
	for mode, user := range map[string]string{"": asUser, "--xdp-mode off": asUser, "--xdp-mode generic": "", "--xdp-mode native": ""} {
		matches(t, h.Run(user, inLab("--hosts 2 "+mode, script)), `^labels abcde 0$`)
	}
	// Once a program has leased a label for itself, the kernel sends no other. The datagrams must still arrive.
	const lease = "ping -F 0x12346 2001:db8::2 >/dev/null & until grep -q 12346 /proc/net/ip6_flowlabel; do kill -0 $!; done;"
	matches(t, h.Run(inLab("--hosts 2 --xdp-mode off", lease+script)), `^labels 0 0$`)
}
