package embedded_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/roced/roced/embedded"
	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

func startNetwork(t *testing.T, hosts int, faults ...string) *embedded.Network {
	t.Helper()
	network, err := embedded.StartNetwork(embedded.NetworkConfig{Hosts: hosts, Seed: 7})
	testnet.Check(t, err)
	t.Cleanup(func() { testnet.Check(t, network.Close()) })
	testnet.Check(t, network.AddFaults(faults...))
	return network
}

// gather has every other host send the first a stream of random bytes, all at once, and checks them.
func gather(network *embedded.Network, size int) error {
	ctx, cancel := context.WithTimeout(context.Background(), testnet.Patience)
	defer cancel()
	data := make([]byte, size)
	rand.Read(data)
	first, others := network.Hosts[0], network.Hosts[1:]
	listener, err := first.ListenStream(ctx, ":7000")
	if err != nil {
		return err
	}
	defer listener.Close()
	errs := make([]error, 2*len(others))
	var streams sync.WaitGroup
	for i, h := range others {
		streams.Go(func() {
			conn, err := h.DialStream(ctx, first.Addr.String()+":7000")
			if err != nil {
				errs[2*i] = errors.Join(err, listener.Close())
				return
			}
			_, err = conn.Write(data)
			errs[2*i] = errors.Join(err, conn.Close())
		})
		streams.Go(func() {
			conn, err := listener.Accept()
			if err == nil {
				defer conn.Close()
				var got []byte
				got, err = io.ReadAll(conn)
				if err == nil && !bytes.Equal(got, data) {
					err = fmt.Errorf("%d bytes from %v are not the %d that were sent", len(got), conn.RemoteAddr(), size)
				}
			}
			errs[2*i+1] = err
		})
	}
	streams.Wait()
	return errors.Join(errs...)
}

// Each network has the same addresses and ports, and faults of its own.
func TestNetworksSideBySide(t *testing.T) {
	for _, fault := range []string{"loss=2%", "delay=1ms", "reorder=5%", "duplicate=5%", "corrupt=2%", "rate=200mbit", "rnr=10%"} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			network := startNetwork(t, 3, fault)
			testnet.Check(t, gather(network, 1<<20))
			if list := network.Faults(); len(list) != 1 || list[0].Text != fault || list[0].Hits == 0 {
				t.Errorf("the faults are %+v", list)
			}
		})
	}
}

// So many senders fill the first host's port, and have to wait for it.
func TestNetworkOfManyHosts(t *testing.T) {
	t.Parallel()
	network := startNetwork(t, 40)
	if last := network.Hosts[39]; last.Name != "h40" || last.Addr != netip.MustParseAddr("192.0.2.40") {
		t.Errorf("the last host is %s at %v", last.Name, last.Addr)
	}
	testnet.Check(t, gather(network, 1<<20))
}

func TestNetworkFaults(t *testing.T) {
	t.Parallel()
	network := startNetwork(t, 2, "errno=ENOSPC,verb=ibv_alloc_pd,nth=2,host=h2")
	for i, want := range [][]error{{nil, nil, nil}, {nil, syscall.ENOSPC, nil}} {
		dev, err := network.Hosts[i].OpenRoute(network.Hosts[1-i].Addr)
		testnet.Check(t, err)
		for call, want := range want {
			if _, err := dev.AllocPD(); !errors.Is(err, want) {
				t.Errorf("call %d on h%d gives %v, want %v", call+1, i+1, err, want)
			}
		}
	}

	testnet.Check(t, network.AddFaults("cm-reject,peer=h1"))
	if err := gather(network, 1); !strings.Contains(fmt.Sprint(err), "reject") {
		t.Errorf("under cm-reject: %v", err)
	}
	testnet.Check(t, network.ClearFaults("cm-reject"))
	testnet.Check(t, gather(network, 1))

	for _, err := range []error{network.AddFaults("loss=1%", "loss=lots"), network.AddFaults("partition,host=h3"), network.ClearFaults("loss")} {
		if err == nil {
			t.Error("a wrong fault is accepted")
		}
	}
	if list := network.Faults(); len(list) != 1 || list[0].Hits != 1 {
		t.Errorf("the faults are %+v", list)
	}
	testnet.Check(t, network.ClearFaults())
	if list := network.Faults(); len(list) != 0 {
		t.Errorf("after clearing all: %+v", list)
	}
}

func TestNetworkMulticast(t *testing.T) {
	t.Parallel()
	network, group := startNetwork(t, 3), netip.MustParseAddr("239.1.2.3")
	const key = 5
	var qps []*verbs.QP
	var inboxes []*verbs.Region
	for _, h := range network.Hosts {
		dev, err := h.Open("eth0")
		testnet.Check(t, err)
		pd, err := dev.AllocPD()
		testnet.Check(t, err)
		qp, err := pd.CreateQP(verbs.QPConfig{Type: verbs.UD, QKey: key})
		testnet.Check(t, err)
		inbox, err := pd.Alloc(verbs.GRHSize+5, verbs.AccessLocalWrite)
		testnet.Check(t, err)
		testnet.Check(t, errors.Join(qp.Attach(group), qp.PostRecv(verbs.RecvWR{Local: inbox.SGE(0, verbs.GRHSize+5)})))
		qps, inboxes = append(qps, qp), append(inboxes, inbox)
	}
	handle, err := qps[0].PD().CreateAH(verbs.Address{Dest: group})
	testnet.Check(t, err)
	testnet.Check(t, qps[0].PostSend(verbs.SendWR{Inline: []byte("hello"), To: verbs.Destination{AH: handle, QP: verbs.MulticastQP, QKey: key}}))
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	defer cancel()
	for i, qp := range qps {
		_, err := qp.RecvCQ().Next(ctx)
		if got := string(inboxes[i].Bytes()[verbs.GRHSize:]); err != nil || got != "hello" {
			t.Errorf("h%d got %q, %v", i+1, got, err)
		}
	}
}

var gatherUnprivileged = testnet.Program("gather", func([]string) error {
	if err := syscall.Setuid(65534); err != nil {
		return err
	}
	var open []int
	for range 2 { // the first also opens what the runtime keeps
		network, err := embedded.StartNetwork(embedded.NetworkConfig{Hosts: 2})
		if err != nil {
			return err
		}
		if err := errors.Join(gather(network, 1<<16), network.Close()); err != nil {
			return err
		}
		fds, err := os.ReadDir("/proc/self/fd")
		if err != nil {
			return err
		}
		open = append(open, len(fds))
	}
	if slices.Max(open) > open[0] {
		return fmt.Errorf("the open descriptors grow: %v", open)
	}
	return nil
})

func TestNetworkNeedsNoPrivilegeAndNoNetwork(t *testing.T) {
	t.Parallel()
	calls := testnet.NewHost(t).Run("ip link set lo down; strace -f --seccomp-bpf -e trace=socket,socketpair", gatherUnprivileged)
	if strings.Contains(calls, "socket(") || !strings.Contains(calls, "socketpair(") {
		t.Errorf("want no socket but pairs:\n%s", calls)
	}
}
