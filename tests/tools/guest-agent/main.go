// Command guest-agent runs inside rxe-vm, and starts commands there for package lab.
// Its argument is the serial port that leads to the host.
package main

import (
	"encoding/json"
	"log"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/roced/roced/tests/testnet/guestproto"
)

type agent struct {
	mu  sync.Mutex
	out *json.Encoder
}

func (a *agent) send(e guestproto.Event) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.out.Encode(e); err != nil {
		log.Panic(err)
	}
}

// output forwards what one command prints.
type output struct {
	*agent
	id int
}

func (o output) Write(b []byte) (int, error) {
	o.send(guestproto.Event{ID: o.id, Output: b})
	return len(b), nil
}

func (a *agent) start(r guestproto.Request) (pid int) {
	cmd := exec.Command("bash", "-c", r.Script)
	cmd.Env = append(os.Environ(), r.Env...)
	cmd.Stdout, cmd.Stderr = output{a, r.ID}, output{a, r.ID}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.WaitDelay = time.Second
	if err := cmd.Start(); err != nil {
		log.Fatal(err)
	}
	go func() {
		_ = cmd.Wait() // the status says it all
		a.send(guestproto.Event{ID: r.ID, Exited: true, Status: guestproto.Status(cmd.ProcessState)})
	}()
	return cmd.Process.Pid
}

func main() {
	port, err := os.OpenFile(os.Args[1], os.O_RDWR, 0)
	if err != nil {
		log.Fatal(err)
	}
	a := &agent{out: json.NewEncoder(port)}
	pids := map[int]int{}
	for in := json.NewDecoder(port); ; {
		var r guestproto.Request
		if in.Decode(&r) != nil {
			return // the host is done with this guest
		}
		if r.Signal == 0 {
			pids[r.ID] = a.start(r)
		} else {
			_ = syscall.Kill(-pids[r.ID], r.Signal) // it may just have ended
		}
	}
}
