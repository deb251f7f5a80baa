// Package soft is the back end for the devices of a roced node. It is a client
// of the protocol in package abi, as the stock libraries are.
package soft

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/ipc"
)

// A Provider reaches the daemon that serves RunDir, or else an embedded node.
type Provider struct {
	RunDir   string
	Embedded Embedded
	Virtual  bool // the embedded node's peers are in this process too
}

// Embedded is a node in this process.
type Embedded interface {
	Connect() (*net.UnixConn, error)
	Engine(device string) Engine
}

// An Engine is an embedded device's worker, which runs on its clients' calls.
type Engine = interface {
	// Drive does one step.
	Drive()
	// Release says that the caller is about to block.
	Release()
}

func (p *Provider) dial() (*net.UnixConn, error) {
	if p.Embedded != nil {
		return p.Embedded.Connect()
	}
	sock, err := net.DialUnix("unixpacket", nil, &net.UnixAddr{Name: filepath.Join(p.RunDir, abi.SocketName)})
	switch {
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("this user may not use roced; join the group that owns its socket: %w", err)
	case err != nil:
		return nil, fmt.Errorf("no roced serves %s; start one, or set %s: %w", p.RunDir, abi.RunDirEnv, err)
	}
	return sock, nil
}

// openFile opens one file of the client protocol.
func (p *Provider) openFile(o ipc.Options) (*ipc.Conn, []int, error) {
	sock, err := p.dial()
	if err != nil {
		return nil, nil, err
	}
	return ipc.Open(sock, o)
}

// Devices lists the devices that the node itself drives.
func (p *Provider) Devices() ([]backend.DeviceInfo, error) {
	conn, _, err := p.openFile(ipc.Options{Kind: abi.FileList})
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	all, err := conn.Devices()
	var infos []backend.DeviceInfo
	for _, d := range all {
		if !d.Hardware {
			infos = append(infos, backend.DeviceInfo{Name: d.Name, Interface: d.Netdev, Key: backend.DeviceKey{GUID: d.GUID}})
		}
	}
	return infos, err
}
