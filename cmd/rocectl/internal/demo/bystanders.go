package demo

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
)

const patience = 10 * time.Second

// ping sends an ICMP echo request, and returns the round-trip time.
func ping(from, to *host) (time.Duration, error) {
	var conn *icmp.PacketConn
	if err := from.do(func() (err error) {
		conn, err = icmp.ListenPacket("ip4:icmp", from.addr.String())
		return err
	}); err != nil {
		return 0, err
	}
	defer conn.Close()
	request, err := (&icmp.Message{Type: ipv4.ICMPTypeEcho, Body: &icmp.Echo{ID: 1, Seq: 1}}).Marshal(nil)
	if err != nil {
		return 0, err
	}
	start := time.Now()
	_ = conn.SetDeadline(start.Add(patience))
	if _, err := conn.WriteTo(request, &net.IPAddr{IP: to.addr.AsSlice()}); err != nil {
		return 0, err
	}
	for reply := make([]byte, 1500); ; {
		n, _, err := conn.ReadFrom(reply)
		if err != nil || n > 0 && ipv4.ICMPType(reply[0]) == ipv4.ICMPTypeEchoReply {
			return time.Since(start), err
		}
	}
}

// sendByTCP sends size random bytes, and checks that they arrive.
func sendByTCP(from, to *host, size int) error {
	var listener *net.TCPListener
	if err := to.do(func() (err error) {
		listener, err = net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(netip.AddrPortFrom(to.addr, 0)))
		return err
	}); err != nil {
		return err
	}
	defer listener.Close()
	var sender net.Conn
	if err := from.do(func() (err error) {
		sender, err = net.DialTimeout("tcp4", listener.Addr().String(), patience)
		return err
	}); err != nil {
		return err
	}
	defer sender.Close()
	receiver, err := listener.Accept()
	if err != nil {
		return err
	}
	defer receiver.Close()

	sent, received := make([]byte, size), make([]byte, size)
	rand.Read(sent)
	go func() { _, _ = sender.Write(sent) }() // the reader notices a failure
	_ = receiver.SetDeadline(time.Now().Add(patience))
	if _, err := io.ReadFull(receiver, received); err != nil {
		return err
	}
	if !bytes.Equal(sent, received) {
		return errors.New("the data changed on the way")
	}
	return nil
}
