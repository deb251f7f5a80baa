//go:build soak

package stock

import (
	"path/filepath"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// Current releases, from conda-forge. The two MPIs cannot share a prefix.

var currentLibraries = []string{"rdma-core>=60", "ucx>=1.20", "libfabric>=2"}

func currentOpenMPI(t *testing.T) string { return install(t, "openmpi", "openmpi>=5") }
func currentMPICH(t *testing.T) string   { return install(t, "mpich", "mpich>=5") }

// install returns a prefix that has an MPI and currentLibraries.
func install(t *testing.T, name, mpi string) string {
	return testnet.Conda(t, name, append([]string{mpi}, currentLibraries...)...)
}

func linkWith(prefix string) string {
	return "-I" + prefix + "/include -L" + prefix + "/lib -Wl,-rpath," + prefix + "/lib"
}

// using returns the same end with a prefix's programs and libraries.
func (e end) using(prefix string) end {
	e.Host, e.prefix = e.Using(prefix+"/sbin").Using(prefix+"/bin"), prefix
	return e
}

func TestSoakCurrentPrograms(t *testing.T) {
	prefix := currentOpenMPI(t)
	a, b := rocedPair(t, testnet.Link{})
	a, b = a.using(prefix), b.using(prefix)
	// Debian's programs would stand in unseen for any that the prefix lacked. Those of libfabric have to.
	a.Run("cd", prefix+"/bin; ls ibv_{devices,devinfo,{rc,uc,ud,srq}_pingpong} rping ucmatose udaddy rdma_{server,client} rstream mckey ucx_{info,perftest}")
	expectOutput(t, a.start("fi_info --version").Wait(), `libfabric: [2-9]`)
	expectOutput(t, a.start("ibstat").Wait(), "State: Active", "Link layer: Ethernet")
	checkListings(t, a)
	runAll(t, a, b, pingpongs()...)
	runAll(t, a, b, cmPrograms()...)
	runAll(t, a, b,
		mckey(5),
		libfabric("-p verbs -e msg -I 20 -S 65536"), libfabric("-p 'verbs;ofi_rxm' -e rdm -I 20 -S 65536"),
		ucx("-t tag_bw -s 1048576 -n 100 -w 10"), ucx("-t ucp_get -s 65536 -n 200 -w 10"),
	)
	expectNoClients(t, a, b)
}

func TestSoakMPI(t *testing.T) {
	host := testnet.NewHost(t)
	t.Run("Open MPI 4 over libfabric", func(t *testing.T) {
		runMPI(t, host, testnet.BuildMPI(t, checkMPI), openMPIOverLibfabric+oneSidedOfOpenMPI4)
	})
	for name, mpi := range map[string]struct{ prefix, ucx, libfabric string }{
		"Open MPI 5": {currentOpenMPI(t), openMPIOverUCX, openMPIOverLibfabric + oneSidedOfOpenMPI5},
		"MPICH":      {currentMPICH(t), mpichOverUCX, mpichOverLibfabric},
	} {
		program := filepath.Join(testnet.Dir(t), "check-mpi")
		host.Run("cc -O2 -o", program, testnet.Path(t, checkMPI), linkWith(mpi.prefix), "-lmpi")
		for how, recipe := range map[string]string{"over UCX": mpi.ucx, "over libfabric": mpi.libfabric, "with no flags": ""} {
			t.Run(name+" "+how, func(t *testing.T) { runMPI(t, host.Using(mpi.prefix+"/bin"), program, recipe) })
			t.Run(name+" "+how+", checked", func(t *testing.T) { runMPI(t, host.Using(mpi.prefix+"/bin"), program, recipe, "--check") })
		}
	}
}
