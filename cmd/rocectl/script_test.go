package main

import (
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strconv"
	"sync"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"
	"github.com/rogpeppe/go-internal/testscript"

	"github.com/roced/roced/internal/admin"
)

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"rocectl": main})
}

// TestScripts checks the commands' output and exit statuses against canned
// replies. tests/install does the same against real nodes.
func TestScripts(t *testing.T) {
	captures, err := filepath.Abs("../../tests/captures")
	if err != nil {
		t.Fatal(err)
	}
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Setenv("CAPTURES", captures)
			env.Setenv("ROCED_RUN_DIR", env.WorkDir)
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"exits": exits, "serve": serve},
	})
}

// exits is the script command "exits STATUS PROGRAM ARGUMENT...".
func exits(ts *testscript.TestScript, _ bool, args []string) {
	status := 0
	err := ts.Exec(args[1], args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		status, err = exit.ExitCode(), nil
	}
	ts.Check(err)
	if strconv.Itoa(status) != args[0] {
		ts.Fatalf("exit status %d, want %s", status, args[0])
	}
}

// serve is the script command that plays the daemon. It answers the nth request
// for /v1/NAME with the file NAME.n, or else NAME, and with NAME.refused as a
// refusal. It streams capture.pcap as a capture, and notes requests in "requests".
func serve(ts *testscript.TestScript, _ bool, _ []string) {
	dir := ts.MkAbs(".")
	listener, err := net.Listen("unix", filepath.Join(dir, admin.SocketName))
	ts.Check(err)
	var (
		mu       sync.Mutex
		seen     = map[string]int{}
		requests []byte
	)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		requests = fmt.Appendln(requests, r.Method, r.URL)
		_ = os.WriteFile(filepath.Join(dir, "requests"), requests, 0o600)
		name := filepath.Join(dir, path.Base(r.URL.Path))
		seen[name]++
		if refusal, err := os.ReadFile(name + ".refused"); err == nil {
			http.Error(w, string(refusal), http.StatusForbidden)
		} else if reply, err := os.ReadFile(fmt.Sprint(name, ".", seen[name])); err == nil {
			_, _ = w.Write(reply)
		} else if r.URL.Path == admin.PathCapture {
			streamCapture(gob.NewEncoder(w), name+".pcap")
		} else {
			http.ServeFile(w, r, name)
		}
	})}
	go func() { _ = server.Serve(listener) }()
	ts.Defer(func() { server.Close() })
}

// streamCapture sends a file's frames: each second one outbound on eth1, and
// with one frame dropped between any two.
func streamCapture(out *gob.Encoder, name string) {
	file, _ := os.Open(name)
	defer file.Close()
	r, err := pcapgo.NewReader(file)
	for n := uint64(0); err == nil; n++ {
		data, info, end := r.ReadPacketData()
		if end != nil {
			return
		}
		err = out.Encode(admin.Frame{Time: info.Timestamp, Netdev: fmt.Sprint("eth", n%2), Outbound: n%2 == 1, Dropped: n, Data: data})
	}
}
