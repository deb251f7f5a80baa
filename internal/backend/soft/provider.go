// Package soft is the back end for the devices of a roced node.
package soft

import (
	"errors"

	"github.com/roced/roced/internal/backend"
)

// A Provider reaches the node that serves a run directory.
type Provider struct {
	RunDir string
}

// Devices lists the node's software devices.
func (p *Provider) Devices() ([]backend.DeviceInfo, error) { return nil, errors.ErrUnsupported }

// Open opens a context on a device.
func (p *Provider) Open(string, func(backend.Event)) (backend.Device, error) {
	return nil, errors.ErrUnsupported
}
