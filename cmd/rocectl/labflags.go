package main

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/run"
	"github.com/roced/roced/internal/config"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/settings"
)

// labOptions are the flags of rocectl lab and rocectl lab up.
type labOptions struct {
	lab.Config
	observers
	run     run.Options
	capture string

	faults      []string
	requireHits bool
	ownSeed     bool // the lab chose it, and has yet to print it
}

func (o *labOptions) addFlags(cmd *cobra.Command) {
	o.Hosts, o.Devices, o.MTU = 1, 1, lab.DefaultMTU
	flags := cmd.Flags()
	flags.Var(numberFlag(&o.Hosts), "hosts", "the `number` of hosts")
	flags.Var(numberFlag(&o.Devices), "devices", "the `number` of devices of each host, each on a subnet of its own")
	flags.StringVar(&o.DeviceName, "device-name", settings.DevicePrefix, "the `name` of the devices, which a number from 0 follows")
	flags.StringVar(&o.NIC, "nic", "", "give the devices the limits and the missing features of the NIC of this `name`: "+strings.Join(nic.Names(), ", "))
	flags.StringArrayVar(&o.faults, "fault", nil, "a `fault` such as loss=1% or errno=ENOMEM,verb=ibv_reg_mr,nth=3; see rocectl fault --help")
	flags.BoolVar(&o.requireHits, "require-hits", false, "fail if a fault has never struck")
	flags.Var(numberFlag(&o.Seed), "seed", "the `number` that fixes the faults' decisions (default: a random one, which is printed)")
	flags.StringVar(&o.capture, "capture", "", "record every host's RoCE packets in this pcapng `file`")
	flags.StringVar(&o.LogLevel, "log-level", "error", "the least `level` that the nodes log on standard error: debug, info, warn or error")
	flags.BoolVar(&o.run.SharePages, "share-pages", false, "move the pages of large regions to shared memory, for speed")
	o.observers.addFlags(flags)
	flags.Var(numberFlag(&o.MTU), "mtu", "the MTU of the hosts' interfaces, in `bytes`; 4200 gives RoCE MTU 4096, and 1500 gives 1024")
	flags.Var(xdpModeFlag(&o.XDPMode), "xdp-mode", "send RoCE through the hosts' interfaces, in this mode: auto, native, generic or off (default: it stays in memory)")
	config.AddLimitFlags(flags)
}

// complete checks the flags, and reads the limits from them and from roced's variables.
func (o *labOptions) complete(cmd *cobra.Command) error {
	switch {
	case o.Hosts < 1 || o.Hosts > lab.MaxHosts:
		return fmt.Errorf("--hosts must be 1 to %d", lab.MaxHosts)
	case o.Devices < 1 || o.Devices > lab.MaxDevices || o.Hosts*o.Devices > lab.MaxPorts:
		return fmt.Errorf("--devices must be 1 to %d, and all hosts together can have %d", lab.MaxDevices, lab.MaxPorts)
	case o.MTU < lab.MinMTU || o.MTU > lab.MaxMTU:
		return fmt.Errorf("--mtu must be %d to %d", lab.MinMTU, lab.MaxMTU)
	case new(slog.Level).UnmarshalText([]byte(o.LogLevel)) != nil:
		return errors.New("--log-level must be debug, info, warn or error")
	case o.capture == "-":
		return errors.New("standard output is the command's; give --capture a file or a named pipe")
	case o.DeviceName == "":
		return errors.New("--device-name needs a name, such as rxe")
	}
	if err := settings.CheckDeviceName(fmt.Sprint(o.DeviceName, o.Devices-1)); err != nil {
		return fmt.Errorf("--device-name: %w", err)
	}
	if _, err := nic.Find(o.NIC); err != nil {
		return fmt.Errorf("--nic: %w", err)
	}
	node, err := config.LoadLimits(cmd.Flags())
	if err != nil {
		return err
	}
	o.Limits, o.MaxMessage, o.CMRate = node.Limits, node.NewLink.MaxMessage, node.NewLink.CMRate
	for _, text := range o.faults {
		if err := o.CheckFault(text); err != nil {
			return err
		}
	}
	return o.checks.Validate()
}
