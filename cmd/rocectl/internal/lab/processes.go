package lab

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// numbersIn lists the PIDs or the descriptors in a directory of /proc.
func numbersIn(dir string) (numbers []int) {
	entries, _ := os.ReadDir(dir) // without it, no keeper starts
	for _, entry := range entries {
		if n, err := strconv.Atoi(entry.Name()); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

// stopped and sleeping are states in /proc/PID/stat.
const stopped, sleeping = 'T', 'S'

// stateOf returns zeros for a process that has gone.
func stateOf(pid int) (state rune, parent int) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	_, _ = fmt.Sscanf(string(stat[bytes.LastIndexByte(stat, ')')+1:]), " %c %d", &state, &parent)
	return state, parent
}

// networkOf identifies the network namespace of a process or thread. Unlike its link in "ns", that works for one that cannot be traced.
func networkOf(pid int) uint64 {
	var stat unix.Stat_t
	_ = unix.Stat(fmt.Sprintf("/proc/%d/net/dev", pid), &stat) // 0 for one that has gone
	return stat.Ino
}

// programs lists a host's processes, parents first: its commands, the orphans in its network, and all that descends from those.
func (s *site) programs() (pids []int) {
	childrenOf, network := map[int][]int{}, networkOf(s.thread)
	for _, pid := range numbersIn("/proc") {
		_, parent := stateOf(pid)
		childrenOf[parent] = append(childrenOf[parent], pid)
	}
	for _, pid := range childrenOf[os.Getpid()] {
		if s.commands[pid] || networkOf(pid) == network {
			pids = append(pids, pid)
		}
	}
	for i := 0; i < len(pids); i++ {
		pids = append(pids, childrenOf[pids[i]]...)
	}
	return pids
}

// stopPrograms stops a host's processes, also those that they start meanwhile, and returns the ones that were not stopped before.
// Parents stop first and are to go on last, so that no shell sees its jobs stop.
func (s *site) stopPrograms() (newlyStopped []int) {
	seen := map[int]bool{}
	for {
		fresh := slices.DeleteFunc(s.programs(), func(pid int) bool { return seen[pid] })
		if len(fresh) == 0 {
			return newlyStopped
		}
		for _, pid := range fresh {
			seen[pid] = true
			if state, _ := stateOf(pid); state != stopped && unix.Kill(pid, unix.SIGSTOP) == nil {
				newlyStopped = append(newlyStopped, pid)
			}
		}
	}
}
