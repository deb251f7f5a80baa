// Package embedded runs a roced node inside the calling program, with no daemon.
//
// The node is used through package verbs, like any other. The program's own posts
// and polls run the engine, so a message passes through no other thread. While the
// program sleeps in a wait, or does something else, a goroutine runs the engine.
//
// The node takes UDP port 4791 of its interfaces for itself, so no roced may serve
// them. It uses XDP if it has the privileges that roced needs, and otherwise sockets.
//
// For tests, [StartNetwork] makes any number of connected nodes in memory, with faults on demand.
package embedded

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/roced/roced/controlplane"
	"github.com/roced/roced/internal/backend"
	"github.com/roced/roced/internal/backend/hardware"
	"github.com/roced/roced/internal/backend/soft"
	"github.com/roced/roced/internal/settings"
	"github.com/roced/roced/verbs"
)

// Config describes a node. A setting that is left empty has roced's default.
type Config struct {
	Interfaces []string     // the network interfaces to serve; at least one
	XDPMode    string       // auto, native, generic or off
	Trains     string       // auto, on or off
	Offload    string       // auto, require or off
	Log        *slog.Logger // nil discards the log
}

// Start starts a node in the caller's network namespace. Closing the node stops it.
func Start(config Config) (*verbs.Node, error) {
	if len(config.Interfaces) == 0 {
		return nil, errors.New("embedded: Config.Interfaces names no interface to serve")
	}
	if err := errors.Join(
		oneOf("XDPMode", config.XDPMode, "auto", "native", "generic", "off"),
		oneOf("Trains", config.Trains, "auto", "on", "off"),
		oneOf("Offload", config.Offload, "auto", "require", "off"),
	); err != nil {
		return nil, err
	}
	wanted := settings.DefaultNode()
	wanted.Embedded, wanted.Log = true, config.Log
	for _, name := range config.Interfaces {
		link := settings.DefaultLink(name)
		link.XDPMode = cmp.Or(config.XDPMode, link.XDPMode)
		link.Trains = cmp.Or(config.Trains, link.Trains)
		link.Offload = cmp.Or(config.Offload, link.Offload)
		link.Workers = 1 // the caller is the worker
		wanted.Links = append(wanted.Links, link)
	}
	node, err := controlplane.Start(wanted)
	if err != nil {
		return nil, fmt.Errorf("embedded: %w", err)
	}
	n := new(verbs.Node)
	backend.Attach(n, node.Close, &soft.Provider{Embedded: node}, hardware.Provider{})
	return n, nil
}

func oneOf(field, value string, allowed ...string) error {
	if value != "" && !slices.Contains(allowed, value) {
		return fmt.Errorf("embedded: Config.%s is %q, and must be one of %q", field, value, allowed)
	}
	return nil
}
