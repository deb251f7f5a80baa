package main

import (
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"github.com/roced/roced/tests/testnet"
)

// coreSeconds is the time that cores 0 and 1 have spent in programs, the kernel
// and interrupts, and the time for which a hypervisor has kept them waiting.
func coreSeconds(t testnet.T) (busy, stolen float64) {
	const ticksPerSecond = 100 // USER_HZ
	stat, err := os.ReadFile("/proc/stat")
	testnet.Check(t, err)
	for _, line := range strings.Split(string(stat), "\n")[1:3] {
		var name string
		var user, nice, system, idle, iowait, irq, softirq, steal float64
		_, err := fmt.Sscan(line, &name, &user, &nice, &system, &idle, &iowait, &irq, &softirq, &steal)
		testnet.Check(t, err)
		busy += (user + nice + system + irq + softirq) / ticksPerSecond
		stolen += steal / ticksPerSecond
	}
	return busy, stolen
}

// withCPU adds the CPU time to the reading of a transfer that lasts for length.
func withCPU(t testnet.T, length time.Duration, run func() reading) reading {
	used := func() float64 {
		busy, _ := coreSeconds(t)
		for _, p := range spinners {
			busy -= p.Usage().CPU.Seconds()
		}
		return busy
	}
	before := used()
	r := run()
	if r[gbps] > 0 {
		r[cpuPerGB] = (used() - before) / (r[gbps] / 8 * length.Seconds())
	}
	return r
}

// spinners are the processes of -load in the current run.
var spinners []*testnet.Proc

// startLoad starts the processes of -load. They end with t.
func startLoad(t testnet.T) {
	t.Cleanup(func() { spinners = nil })
	if *load == 0 {
		return
	}
	h := testnet.NewHost(t)
	for range *load {
		spinners = append(spinners, h.Start("exec taskset -c 0,1 bash -c 'while ((SECONDS < 600)); do :; done'"))
	}
}

// maxStolen is the share of the cores' time, in percent, that other machines may take from a run.
const maxStolen = 3

// undisturbed repeats a run that other machines took time from, whatever it
// found, for as long as the -patience of the whole benchmark lasts.
func undisturbed(t testnet.T, run func() reading) reading {
	for {
		start := time.Now()
		_, before := coreSeconds(t)
		r := run()
		_, after := coreSeconds(t)
		r[percentStolen] = 100 * (after - before) / (2 * time.Since(start).Seconds())
		if r[percentStolen] <= maxStolen || *patience <= 0 {
			return r
		}
		log.Printf("again, since other machines took %.0f%% of the cores' time", r[percentStolen])
		*patience -= time.Since(start)
	}
}
