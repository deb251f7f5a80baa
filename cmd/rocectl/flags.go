package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/roced/roced/internal/admin"
)

// addLinkFlag gives cmd and its subcommands --link.
func addLinkFlag(cmd *cobra.Command, f *admin.Filter) {
	cmd.PersistentFlags().StringVarP(&f.Link, "link", "l", "", "only this link, by device or interface `name`")
}

// qpnValue is a QP number on the command line: decimal, as rocectl and rdma
// print it, or hexadecimal, as perftest and tshark do. 0 means that none is set.
type qpnValue uint32

func (q *qpnValue) Set(s string) error {
	digits, hex := strings.CutPrefix(strings.ToLower(s), "0x")
	base := 10
	if hex {
		base = 16
	}
	n, err := strconv.ParseUint(digits, base, 24)
	if err != nil || n == 0 {
		return errors.New("a QP number is 1 to 16777215, or 0x1 to 0xffffff")
	}
	*q = qpnValue(n)
	return nil
}

func (q *qpnValue) String() string { return strconv.Itoa(int(*q)) }
func (q *qpnValue) Type() string   { return "QPN" }

// qpnArgument checks the argument count with count, and stores the first in f.
func qpnArgument(f *admin.Filter, count cobra.PositionalArgs) cobra.PositionalArgs {
	return cobra.MatchAll(count, func(_ *cobra.Command, args []string) error {
		if len(args) == 0 {
			return nil
		}
		if err := (*qpnValue)(&f.QPN).Set(args[0]); err != nil {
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

// xdpModeValue is a value of roced's --xdp-mode.
type xdpModeValue string

func (m *xdpModeValue) Set(s string) error {
	s = strings.ToLower(s)
	if !slices.Contains([]string{"auto", "native", "generic", "off"}, s) {
		return errors.New("choose from auto, native, generic, off")
	}
	*m = xdpModeValue(s)
	return nil
}

func (m *xdpModeValue) String() string { return string(*m) }
func (m *xdpModeValue) Type() string   { return "mode" }

func addXDPModeFlag(cmd *cobra.Command, mode *string) {
	*mode = "auto"
	cmd.Flags().Var((*xdpModeValue)(mode), "xdp-mode", "roced's XDP mode: auto, native, generic or off")
}
