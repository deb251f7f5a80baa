package abi

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// ErrDisconnected is wrapped by the errors of a Conn whose other end has gone.
var ErrDisconnected = Errorf(unix.EIO, "the connection to roced is lost")

// Conn is the client's end of a connection. Its methods are safe from any goroutine.
type Conn struct {
	Token uint32 // from the Welcome

	sock  *Socket
	queue combiner
	mu    sync.Mutex // one message at a time
	buf   []byte
}

// Greet opens a file on a connected socket ("unixpacket"), which it takes over, also on failure.
// It returns the Welcome's descriptors. FileKind says what goes in files and what comes back.
func Greet(sock *net.UnixConn, kind FileKind, device string, files ...*os.File) (*Conn, []int, error) {
	c := &Conn{sock: NewSocket(sock), buf: make([]byte, MaxReplyBytes)}
	hello := Hello{Magic: ProtocolMagic, Version: ProtocolVersion, Kind: kind, Device: DeviceName(device)}
	var send []int
	for _, f := range files {
		send = append(send, int(f.Fd()))
	}
	data, fds, err := c.Exchange(Marshal(hello), send...)
	var welcome Welcome
	if err == nil {
		err = Unmarshal(data, &welcome)
	}
	if err != nil {
		CloseFDs(fds)
		_ = sock.Close()
		return nil, nil, err
	}
	c.Token = welcome.Token
	return c, fds, nil
}

// WaitDirectly has commands wait for their replies on the caller's thread, which is
// faster. Call it first, and only if the other end is in another process.
func (c *Conn) WaitDirectly() error { return c.sock.SetDirect(true, unix.Timeval{}) }

// Exchange sends a message as it is, and returns the reply's data and descriptors.
func (c *Conn) Exchange(msg []byte, send ...int) (data []byte, fds []int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	err = WriteMessage(c.sock, msg, send...)
	if err == nil {
		msg, fds, err = ReadMessage(c.sock, c.buf)
	}
	if _, refused := errors.AsType[*Error](err); refused {
		return nil, nil, err
	} else if err != nil {
		return nil, nil, fmt.Errorf("%w: %w", ErrDisconnected, err)
	}
	if data, err = ParseReply(msg); err != nil {
		CloseFDs(fds)
		return nil, nil, err
	}
	return bytes.Clone(data), fds, nil
}

// Call runs a verbs command. resp points to the kernel's response struct and then, where the
// command has it, to rxe's.
func (c *Conn) Call(cmd Command, req any, resp ...any) error {
	data, err := c.Do(MarshalCommand(cmd, req, resp...))
	if err != nil {
		return err
	}
	return Unmarshal(data, resp...)
}

// CallFDs is Call for the commands that send or return descriptors.
func (c *Conn) CallFDs(cmd Command, send []int, req any, resp ...any) ([]int, error) {
	data, fds, err := c.Exchange(MarshalCommand(cmd, req, resp...), send...)
	if err == nil {
		err = Unmarshal(data, resp...)
	}
	if err != nil {
		CloseFDs(fds)
		return nil, err
	}
	return fds, nil
}

// Describe returns a device's present state. It works on FileList and FileVerbs.
func (c *Conn) Describe(device string) (DeviceInfo, error) {
	var info DeviceInfo
	err := c.callJSON(CmdDescribeDevice, DescribeDeviceCmd{DeviceName(device)}, &info)
	return info, err
}

// Devices describes every device. It works on FileList and FileVerbs.
func (c *Conn) Devices() ([]DeviceInfo, error) {
	var names []string
	if err := c.callJSON(CmdListDevices, nil, &names); err != nil {
		return nil, err
	}
	var devices []DeviceInfo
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

func (c *Conn) callJSON(cmd Command, req, resp any) error {
	data, fds, err := c.Exchange(MarshalCommand(cmd, req))
	CloseFDs(fds)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, resp)
}

// Close ends the connection, and with it everything that was made through it.
func (c *Conn) Close() error { return c.sock.Close() }

// MarshalCommand frames a verbs command as libibverbs does. Only the sizes of resp are used.
func MarshalCommand(cmd Command, req any, resp ...any) []byte {
	body := 0
	if req != nil {
		body = binary.Size(req)
	}
	var out [2]int // the kernel's part, and the driver's
	for i, part := range resp {
		out[min(i, 1)] += binary.Size(part)
	}
	if cmd&CmdExtended == 0 {
		h := CommandHeader{cmd, uint16((commandHeaderBytes + body) / 4), uint16((out[0] + out[1]) / 4)}
		return Marshal(h, req)
	}
	h := CommandHeader{cmd, uint16(body / 8), uint16(out[0] / 8)}
	return Marshal(h, ExCommandHeader{ProviderOutWords: uint16(out[1] / 8)}, req)
}

// Request is a verbs command as the daemon sees it.
type Request struct {
	Command Command
	Body    []byte // the command's struct; for a plain command, the driver's data too
	// The room for the response. A plain command gives one total, in Out.
	Out, DriverOut int
}

// ParseCommand checks a verbs command's framing as the kernel does. Body aliases msg.
func ParseCommand(msg []byte) (Request, error) {
	var h CommandHeader
	if Unmarshal(msg, &h) != nil {
		return Request{}, Errorf(unix.EINVAL, "command of %d bytes has no room for its header", len(msg))
	}
	body := msg[commandHeaderBytes:]
	if h.Command&CmdExtended == 0 {
		if int(h.InWords)*4 != len(msg) {
			return Request{}, Errorf(unix.EINVAL, "command announces %d bytes and has %d", int(h.InWords)*4, len(msg))
		}
		return Request{Command: h.Command, Body: body, Out: int(h.OutWords) * 4}, nil
	}
	var ex ExCommandHeader
	if Unmarshal(body, &ex) != nil {
		return Request{}, Errorf(unix.EINVAL, "extended command of %d bytes has no room for its header", len(msg))
	}
	body = body[binary.Size(ex):]
	if want := (int(h.InWords) + int(ex.ProviderInWords)) * 8; want != len(body) {
		return Request{}, Errorf(unix.EINVAL, "extended command announces %d bytes and has %d", want, len(body))
	}
	return Request{h.Command, body[:int(h.InWords)*8], int(h.OutWords) * 8, int(ex.ProviderOutWords) * 8}, nil
}
