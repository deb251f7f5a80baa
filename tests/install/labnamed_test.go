package install

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/tests/testnet"
)

// leavesNoLab marks the processes of a script, and fails the test if any outlives it.
func leavesNoLab(t *testing.T) (prefix string) {
	t.Cleanup(func() {
		for pid, name := range marked(t) {
			t.Errorf("%s is left", name)
			_ = unix.Kill(pid, unix.SIGKILL) // it may have ended with another
		}
	})
	return "export " + mark(t) + ";"
}

func awaitNoLab(t *testing.T) {
	testnet.Eventually(t, "the lab's processes to end", func() bool { return len(marked(t)) == 0 })
}

// Each command comes from a session of its own, as from another terminal.
func TestNamedLab(t *testing.T) {
	h, work := machine(t)
	user := leavesNoLab(t) + " cd " + work + "; " + asUser + " setsid --wait"
	matches(t, h.Run(user, "rocectl lab up ci --hosts 2 --devices 2 --check --require-hits --fault loss=1%,opcode=atomic 7>&1"), `--seed \d+`, `^ci is up`)
	fails(t, h, user+" rocectl lab up ci", `named ci already`)
	matches(t, h.Run(user, "rocectl lab list"), `^ci +2 +2 +\d+$`)

	server := h.Start(user, "rocectl lab exec --lab ci h2 -- rdma_server")
	server.Until("the server", func() bool { return strings.Contains(h.Run(user, "rocectl cm --lab ci --all-hosts"), "LISTEN") })
	matches(t, h.Run(user, "rocectl lab exec --lab ci h1 -- rdma_client -s h2"), transferred)
	server.Wait()
	matches(t, h.Run(user, "rocectl lab exec --lab ci h2 --", testnet.BuildC(t, "tests/install/testdata/count-devices.c", "-libverbs")), `^2 devices`, `\[leak\]`)
	matches(t, h.Run(user, "rocectl ping --lab ci --count 1 h2;", asUser, "rocectl --lab ci link"), `rxe_roced1`)

	matches(t, h.Run(user, "rocectl fault --lab ci add power-off,host=h1"), `power-off,host=h1 +h1 +active`)
	fails(t, h, user+" rocectl lab exec --lab ci h1 true", `h1 has no power`)
	h.Run(user, "rocectl fault --lab ci clear power-off;", asUser, "rocectl lab exec --lab ci h1 -- sh -c 'setsid sleep 600 >/dev/null 2>&1 &'")

	const other = "setpriv --reuid daemon --regid nogroup --clear-groups "
	fails(t, h, other+"rocectl lab exec --lab ci h1 true", `no lab named "ci"`)
	matches(t, h.Run(other, "/usr/bin/python3 -c", testnet.Quote(`import socket; s = socket.socket(socket.AF_UNIX); s.connect("\0roced/lab/65534/ci"); print(s.recv(9))`)), `^b''$`)

	fails(t, h, user+" rocectl lab down ci", `0 errors and \d+ warning`, `hits of power-off,host=h1: 1`, `opcode=atomic never struck`)
	fails(t, h, user+" rocectl lab down ci", `no lab named "ci"`)
	awaitNoLab(t)
	refused(t, h, "rocectl lab up a/b", "cannot name a lab")
}

func TestNamedLabLeavesNothing(t *testing.T) {
	h, _ := machine(t)
	for _, user := range []string{asUser, withoutNamespaces} {
		for _, victim := range []string{"rocectl", "lab-keeper"} {
			h.Run(leavesNoLab(t), user, "rocectl lab up doomed")
			dir := h.Run(leavesNoLab(t), user, "rocectl lab exec --lab doomed h1 -- sh -c 'ibv_devinfo >/dev/null && printf $ROCED_LAB; setsid sleep 600 >/dev/null 2>&1 &'")
			if user == withoutNamespaces {
				matches(t, h.Run("stat -c %a", dir), `^700$`)
			}
			testnet.Check(t, killNamed(t, victim))
			awaitNoLab(t)
			matches(t, h.Run("test ! -e", dir, "&&", user, "rocectl lab list --json"), `^\[\]$`)
		}
	}
}

func TestLabExecStandsForItsCommand(t *testing.T) {
	const script = `state() { until grep -q "^State:.$1" /proc/$(<pid)/status; do sleep .01; done; }
		rocectl lab exec $lab h2 -- bash -c 'trap "echo got ABRT; exit" ABRT; echo $$ >new; mv new pid; while :; do sleep .05; done' &
		until test -e pid; do sleep .01; done
		kill -STOP $!; state T; kill -CONT $!; state S; kill -ABRT $!; wait $!; rm pid
		mkfifo go; rocectl lab exec $lab h2 -- sh -c 'read line <go; exec ibv_devinfo' &
		rocectl fault $lab add errno=EIO,verb=open_device,process=$! >/dev/null
		rocectl lab exec $lab h2 -- ibv_devinfo >/dev/null; echo >go; rm go; wait $! || echo struck`
	h, work := machine(t)
	user := leavesNoLab(t) + " cd " + work + "; " + asUser
	matches(t, h.Run(user, inLab("--hosts 2", script)), `^got ABRT$`, `^struck$`)
	matches(t, h.Run(user, "bash -ec", testnet.Quote("rocectl lab up pids --hosts 2; lab='--lab pids';"+script+"; rocectl lab down pids")), `^got ABRT$`, `^struck$`)
	awaitNoLab(t)
}

func TestLabExamplesOfFrameworks(t *testing.T) {
	goRoot, err := exec.Command("go", "env", "GOROOT").Output()
	testnet.Check(t, err)
	for file, passed := range map[string]string{"test_rdma.py": `1 passed`, "CMakeLists.txt": `100% tests passed.* out of 3`, "rdma_test.go": `^ok `} {
		h, work := machine(t)
		command := example(t, work, file)
		if file == "rdma_test.go" { // an ordinary user has no build cache here, and would compile the standard library
			command = strings.Replace(command, asUser, "", 1)
		}
		matches(t, h.Run(leavesNoLab(t), "PATH=$PATH:"+filepath.Join(strings.TrimSpace(string(goRoot)), "bin")+";", command), passed)
		awaitNoLab(t)
	}
}
