package ipc

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

// ErrDisconnected is wrapped by the errors of a Conn whose other end has gone.
var ErrDisconnected = abi.Errorf(unix.EIO, "the connection to roced is lost")

// Conn is the client's end of a connection. Its methods are safe from any goroutine.
type Conn struct {
	abi.Welcome

	sock  *Socket
	queue combiner
	mu    sync.Mutex // one message at a time
	buf   []byte
}

// A Greeting is what a client says first. abi.FileKind says what goes in Files.
type Greeting struct {
	Kind     abi.FileKind
	Device   string
	Files    []*os.File
	Features abi.Features
	Canary   uint64 // with abi.FeatureCanary
}

// Greet opens a file on a connected socket ("unixpacket"), which it takes over, also on failure.
// It returns the Welcome's descriptors.
func Greet(sock *net.UnixConn, g Greeting) (*Conn, []int, error) {
	c := &Conn{sock: NewSocket(sock), buf: make([]byte, abi.MaxReplyBytes)}
	hello := abi.Marshal(abi.Hello{Magic: abi.ProtocolMagic, Version: abi.ProtocolVersion, Kind: g.Kind, Features: g.Features, Device: abi.DeviceName(g.Device)})
	if g.Features&abi.FeatureCanary != 0 {
		hello = append(hello, abi.Marshal(abi.HelloCanary{Addr: g.Canary})...)
	}
	var send []int
	for _, f := range g.Files {
		send = append(send, int(f.Fd()))
	}
	data, fds, err := c.Exchange(hello, send...)
	if err == nil {
		err = abi.Unmarshal(data, &c.Welcome)
	}
	if err != nil {
		CloseFDs(fds)
		_ = sock.Close()
		return nil, nil, err
	}
	return c, fds, nil
}

// UseBlockingIO has commands wait for their replies on the caller's thread, which is
// faster. Call it first, and only if the other end is in another process.
func (c *Conn) UseBlockingIO() error { return c.sock.SetBlocking(true, unix.Timeval{}) }

// Exchange sends a message as it is, and returns the reply's data and descriptors.
func (c *Conn) Exchange(msg []byte, send ...int) (data []byte, fds []int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	err = WriteMessage(c.sock, msg, send...)
	if err == nil {
		msg, fds, err = ReadMessage(c.sock, c.buf)
	}
	if _, refused := errors.AsType[*abi.Error](err); refused {
		return nil, nil, err
	} else if err != nil {
		return nil, nil, fmt.Errorf("%w: %w", ErrDisconnected, err)
	}
	data, err = ParseReply(msg)
	if err != nil {
		CloseFDs(fds)
		return nil, nil, err
	}
	return bytes.Clone(data), fds, nil
}

// Call runs a verbs command. resp points to the kernel's response struct and then, where the
// command has it, to rxe's.
func (c *Conn) Call(cmd abi.Command, req any, resp ...any) error {
	data, err := c.Do(abi.MarshalCommand(cmd, req, resp...))
	if err != nil {
		return err
	}
	return abi.Unmarshal(data, resp...)
}

// CallFDs is Call for the commands that send or return descriptors.
func (c *Conn) CallFDs(cmd abi.Command, send []int, req any, resp ...any) ([]int, error) {
	data, fds, err := c.Exchange(abi.MarshalCommand(cmd, req, resp...), send...)
	if err == nil {
		err = abi.Unmarshal(data, resp...)
	}
	if err != nil {
		CloseFDs(fds)
		return nil, err
	}
	return fds, nil
}

// Describe returns a device's present state. It works on FileList and FileVerbs.
func (c *Conn) Describe(device string) (abi.DeviceInfo, error) {
	var info abi.DeviceInfo
	err := c.callJSON(abi.CmdDescribeDevice, abi.DescribeDeviceCmd{Device: abi.DeviceName(device)}, &info)
	return info, err
}

// Devices describes every device. It works on FileList and FileVerbs.
func (c *Conn) Devices() ([]abi.DeviceInfo, error) {
	var names []string
	if err := c.callJSON(abi.CmdListDevices, nil, &names); err != nil {
		return nil, err
	}
	var devices []abi.DeviceInfo
	for _, name := range names {
		info, err := c.Describe(name)
		if errors.Is(err, unix.ENODEV) {
			continue // removed since the listing
		} else if err != nil {
			return nil, err
		}
		devices = append(devices, info)
	}
	return devices, nil
}

func (c *Conn) callJSON(cmd abi.Command, req, resp any) error {
	data, fds, err := c.Exchange(abi.MarshalCommand(cmd, req))
	CloseFDs(fds)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, resp)
}

// Close ends the connection, and with it everything that was made through it.
func (c *Conn) Close() error { return c.sock.Close() }
