package lab

import (
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/roced/roced/cmd/rocectl/internal/run"
)

// jobVariables are those by which MPI finds that it runs in a batch job, and takes that job's nodes and launcher. The lab's hosts are not among those.
var jobVariables = regexp.MustCompile(`^(SLURM_(JOBID|(JOB_|STEP_)?NODELIST|STEP_?ID)|PBS_(ENVIRONMENT|NODEFILE)|LSB_(JOBID|MCPU_HOSTS)|PE_HOSTFILE|` +
	`PMI_\w+|PMIX_(RANK|NAMESPACE|SERVER_\w+)|HYDRA_(BOOTSTRAP|LAUNCHER_EXTRA_ARGS))=`)

// yieldsTo has the flags of Open MPI 4's mpirun before which the preload library removes a default. It would contradict or override them.
var yieldsTo = map[string]string{
	"OMPI_MCA_orte_default_hostfile":     hostFlags,
	"OMPI_MCA_rmaps_base_mapping_policy": hostFlags + coreFlags + "N,npernode,pernode,npersocket,ppr,byslot,bynode,bycore,nooversubscribe,",
	"OMPI_MCA_hwloc_base_binding_policy": coreFlags + "bind-to-core,bind-to-socket,",
	"OMPI_MCA_rmaps_base_oversubscribe":  "nooversubscribe,",
	// With libfabric, UCX must not be loaded too: its memory hooks hide a shrinking heap from libfabric's cache.
	"OMPI_MCA_osc": "pml:cm,",
}

const (
	hostFlags = "H,host,hostfile,machinefile,default-hostfile,"
	coreFlags = "rf,rankfile,cpu-set,cpu-list,cpus-per-proc,cpus-per-rank,"
)

// leadMPI adds to env the defaults that the user has not set.
func (l *Lab) leadMPI(env run.Env) run.Env {
	env = slices.DeleteFunc(env, jobVariables.MatchString)
	defaults := l.mpiSettings()
	var yielding []string
	for _, name := range slices.Sorted(maps.Keys(defaults)) {
		if env.Get(name) == "" {
			env = env.With(name, defaults[name])
		}
		if yieldsTo[name] != "" && env.Get(name) == defaults[name] {
			yielding = append(yielding, name+","+yieldsTo[name])
		}
	}
	return env.With("ROCED_MPI_DEFAULTS", strings.Join(yielding, " "))
}

// mpiSettings are defaults: the user's own variables and mpirun's flags come first.
func (l *Lab) mpiSettings() map[string]string {
	settings := map[string]string{
		// Ranks go round the hosts, as many times as it takes. Each host would bind its first rank to the same core.
		"OMPI_MCA_rmaps_base_mapping_policy":    "node:oversubscribe", // Open MPI 4
		"OMPI_MCA_rmaps_base_oversubscribe":     "1",                  // also under the user's own policy
		"OMPI_MCA_hwloc_base_binding_policy":    "none",
		"PRTE_MCA_rmaps_default_mapping_policy": "node:oversubscribe", // Open MPI 5
		"PRTE_MCA_hwloc_default_binding_policy": "none",
		"OMPI_MCA_mpi_yield_when_idle":          "1",
	}
	if l.Root != "" { // In /tmp, Open MPI's files would meet those of another lab's h1, and outlast a kill.
		settings["OMPI_MCA_orte_tmpdir_base"], settings["PRTE_MCA_prte_tmpdir_base"] = sharedMemory, sharedMemory
	}
	if os.Geteuid() == 0 { // as it is in most CI containers
		settings["OMPI_ALLOW_RUN_AS_ROOT"], settings["OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"] = "1", "1"
	}
	if len(l.Hosts) == 1 {
		return settings
	}
	names, agent := filepath.Join(l.Dir, namesFile), filepath.Join(l.Dir, binDir, agentName)
	maps.Copy(settings, map[string]string{
		"OMPI_MCA_orte_default_hostfile": names,
		"OMPI_MCA_plm_rsh_agent":         agent,
		"PRTE_MCA_prte_default_hostfile": names,
		"PRTE_MCA_plm_ssh_agent":         agent,
		"HYDRA_HOST_FILE":                names, // MPICH
		"HYDRA_LAUNCHER":                 "rsh",
		"HYDRA_LAUNCHER_EXEC":            agent,

		// Left alone, Open MPI uses UCX only on Mellanox NICs, and UCX and libfabric may prefer TCP.
		"OMPI_MCA_pml":                     "ucx",
		"OMPI_MCA_opal_common_ucx_tls":     "any",
		"OMPI_MCA_opal_common_ucx_devices": "any",
		"UCX_TLS":                          "^tcp",
		"FI_PROVIDER":                      "^tcp,net,sockets,udp",
		// For one-sided calls. UCX's other fence reads with a key that only mlx5 has.
		"OMPI_MCA_osc":             "sm,ucx",
		"UCX_FENCE_MODE":           "weak",
		"UCX_WARN_UNUSED_ENV_VARS": "n", // older releases lack that setting
	})
	return settings
}
