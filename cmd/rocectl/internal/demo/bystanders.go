package demo

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
)

const patience = 10 * time.Second

// ping sends an ICMP echo request, and returns the round-trip time.
func ping(l *lab.Lab, from, to lab.Host) (time.Duration, error) {
	socket, err := l.Socket(from, unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_ICMP)
	if err != nil {
		return 0, err
	}
	defer socket.Close()
	conn, err := net.FilePacketConn(socket)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	request, err := (&icmp.Message{Type: ipv4.ICMPTypeEcho, Body: &icmp.Echo{ID: 1, Seq: 1}}).Marshal(nil)
	if err != nil {
		return 0, err
	}
	start := time.Now()
	_ = conn.SetDeadline(start.Add(patience))
	if _, err := conn.WriteTo(request, &net.IPAddr{IP: to.Addr.AsSlice()}); err != nil {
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
func sendByTCP(l *lab.Lab, from, to lab.Host, size int) error {
	server, err := l.Socket(to, unix.AF_INET, unix.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	defer server.Close()
	sender, err := l.Socket(from, unix.AF_INET, unix.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	defer sender.Close()
	address := &unix.SockaddrInet4{Addr: to.Addr.As4(), Port: 7}
	err = cmp.Or(unix.Bind(int(server.Fd()), address), unix.Listen(int(server.Fd()), 1), unix.Connect(int(sender.Fd()), address))
	if err != nil {
		return err
	}
	listener, err := net.FileListener(server)
	if err != nil {
		return err
	}
	defer listener.Close()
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
