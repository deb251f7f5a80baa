package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/roced/roced/cmd/rocectl/internal/perf"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/wire"
)

// addLinkFlag gives cmd and its subcommands --link.
func addLinkFlag(cmd *cobra.Command, f *admin.Filter) {
	cmd.PersistentFlags().StringVarP(&f.Link, "link", "l", "", "only this link, by device or interface `name`")
}

// parsed is a flag whose text a function reads. The help shows no default that is zero.
type parsed[T comparable] struct {
	value *T
	kind  string
	parse func(string) (T, error)
}

func (p parsed[T]) String() string { return fmt.Sprint(orBlank(*p.value)) }
func (p parsed[T]) Type() string   { return p.kind }

func (p parsed[T]) Set(text string) (err error) {
	*p.value, err = p.parse(text)
	return err
}

func numberFlag[T int | uint64](n *T) pflag.Value { return parsed[T]{n, "number", parseNumber[T]} }
func qpnFlag(qpn *uint32) pflag.Value             { return parsed[uint32]{qpn, "QPN", parseQPN} }
func xdpModeFlag(mode *string) pflag.Value        { return parsed[string]{mode, "mode", parseXDPMode} }
func timeFlag(d *time.Duration) pflag.Value {
	return parsed[time.Duration]{d, "time", perf.ParseSeconds}
}

// parseNumber reads decimal, or hexadecimal after 0x. A leading zero does not mean octal.
func parseNumber[T int | uint64](text string) (T, error) {
	digits, hex := strings.CutPrefix(strings.ToLower(text), "0x")
	base := 10
	if hex {
		base = 16
	}
	n, err := strconv.ParseUint(digits, base, 64)
	if err != nil {
		return 0, errors.New("use a whole number")
	}
	return T(n), nil
}

// parseQPN takes decimal, as rocectl and rdma print it, or hexadecimal, as perftest and tshark do.
func parseQPN(text string) (uint32, error) {
	n, err := parseNumber[uint64](text)
	if err != nil || n == 0 || n > wire.Mask24 {
		return 0, errors.New("a QP number is 1 to 16777215, or 0x1 to 0xffffff")
	}
	return uint32(n), nil
}

// qpnArgument checks the argument count with count, and stores the first in f.
func qpnArgument(f *admin.Filter, count cobra.PositionalArgs) cobra.PositionalArgs {
	return cobra.MatchAll(count, func(_ *cobra.Command, args []string) error {
		if len(args) == 0 {
			return nil
		}
		if err := qpnFlag(&f.QPN).Set(args[0]); err != nil {
			return fmt.Errorf("%q: %w", args[0], err)
		}
		return nil
	})
}

// oneOf parses a list of names from allowed, in either letter case.
func oneOf(chosen *[]string, allowed []string) func(string) error {
	return func(names string) error {
		for name := range strings.SplitSeq(strings.ToUpper(names), ",") {
			name = strings.TrimSpace(name)
			if !slices.Contains(allowed, name) {
				return fmt.Errorf("choose from %s", strings.Join(allowed, ", "))
			}
			*chosen = append(*chosen, name)
		}
		return nil
	}
}

func parseXDPMode(text string) (string, error) {
	mode := strings.ToLower(text)
	if !slices.Contains([]string{"auto", "native", "generic", "off"}, mode) {
		return "", errors.New("choose from auto, native, generic, off")
	}
	return mode, nil
}

func addXDPModeFlag(cmd *cobra.Command, mode *string) {
	*mode = "auto"
	cmd.Flags().Var(xdpModeFlag(mode), "xdp-mode", "roced's XDP mode: auto, native, generic or off")
}
