// Command ceiling measures what a link can carry through AF_XDP with no
// protocol on top: the upper bound for any transport built on it.
//
//	ceiling -dev vb -role sink &
//	ceiling -dev va -role flood -size 1082
//
// The roles echo and ping measure the round trip the same way. The role train
// replaces flood with segmented UDP sends (UDP_SEGMENT) to the address in -to.
package main

import (
	"flag"
	"fmt"
	"log"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"time"

	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

func must[T any](v T, err error) T { check(err); return v }

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// sendTrains sends as many datagrams of the given size per call as fit.
func sendTrains(to netip.Addr, size int, end time.Time) {
	fd := must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0))
	check(unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT, size))
	train := make([]byte, size*min(64, 65000/size))
	for time.Now().Before(end) {
		check(unix.Sendto(fd, train, 0, &unix.SockaddrInet4{Port: 4791, Addr: to.As4()}))
	}
}

func main() {
	dev := flag.String("dev", "", "network device")
	role := flag.String("role", "", "flood, train, sink, ping or echo")
	to := flag.String("to", "", "IPv4 address for -role train; needs a static neighbour entry")
	size := flag.Int("size", 138, "frame size in bytes")
	batch := flag.Int("batch", 32, "frames per doorbell")
	fill := flag.Int("fill", 512, "receive buffers")
	generic := flag.Bool("generic", false, "attach in generic mode")
	length := flag.Duration("time", time.Second, "how long to run")
	flag.Parse()
	runtime.LockOSThread()

	if *role == "train" {
		sendTrains(must(netip.ParseAddr(*to)), *size, time.Now().Add(*length))
		return
	}
	mode := link.XDPDriverMode
	if *generic {
		mode = link.XDPGenericMode
	}
	ifindex := must(net.InterfaceByName(*dev)).Index
	s := open(ifindex, *fill)
	defer redirect(ifindex, s.fd, mode).Close()

	end := time.Now().Add(*length)
	switch *role {
	case "flood":
		for time.Now().Before(end) {
			s.send(*batch, *size)
		}
	case "sink":
		var first, last time.Time
		var frames, bytes int
		for now := time.Now(); now.Before(end); now = time.Now() {
			if n, b := s.receive(); b >= *size || frames > 0 && b > 0 {
				if frames == 0 {
					first = now
				}
				frames, bytes, last = frames+n, bytes+b, now
			}
		}
		if frames == 0 {
			log.Panic("no frame arrived")
		}
		secs := last.Sub(first).Seconds()
		fmt.Printf("%.3f Mpps %.2f Gbit/s\n", float64(frames)/secs/1e6, float64(bytes)*8/secs/1e9)
	case "echo":
		for time.Now().Before(end) {
			if n, _ := s.receive(); n > 0 {
				s.send(n, *size)
			}
		}
	case "ping":
		var trips []time.Duration
		for start := time.Now(); start.Before(end); start = time.Now() {
			s.send(1, *size)
			for n := 0; n == 0 && time.Since(start) < time.Second; n, _ = s.receive() {
			}
			trips = append(trips, time.Since(start))
		}
		slices.Sort(trips)
		fmt.Printf("%.2f us one way (p99 %.2f)\n", trips[len(trips)/2].Seconds()*5e5, trips[len(trips)*99/100].Seconds()*5e5)
	default:
		log.Panic("-role must be flood, train, sink, ping or echo")
	}
}
