package config

import (
	"math"
	"slices"
	"strings"

	"github.com/roced/roced/internal/settings"
)

// A setting is one key of the file, one flag and one ROCED_* variable.
type setting struct {
	key, help string
	value
}

const (
	keyConfig    = "config"
	keyInterface = "interface"
	keyLinks     = "links"
	keyName      = "name" // only in an entry of keyLinks
)

// linkSettings are the settings that an entry of "links" can override.
func linkSettings(l *settings.Link) []setting {
	driver := func(s string) (name string, err error) {
		err = oneOf(&name, settings.OffloadDrivers()...).set(s)
		return name, err
	}
	return []setting{
		{"xdp-mode", "how packets arrive; off uses a UDP socket and needs no privilege", oneOf(&l.XDPMode, "auto", "native", "generic", "off")},
		{"trains", "send runs of packets with UDP segmentation", oneOf(&l.Trains, "auto", "on", "off")},
		{"zero-copy", "let the NIC's driver share packet memory with roced, in native XDP", oneOf(&l.ZeroCopy, "auto", "on", "off")},
		{"offload", "let a RoCE NIC own its link", oneOf(&l.Offload, "auto", "require", "off")},
		{"offload-drivers", "kernel drivers whose devices may own a link", list(&l.OffloadDrivers, driver)},
		{"workers", "engine threads for each link; 0 chooses by the number of CPUs", number(&l.Workers, 0, 32)},
		{"cpus", "pin the workers to these CPUs in turn, such as 2,4-7", cpuList(&l.CPUs)},
		{"dscp", "DSCP of QPs that set no traffic class", number(&l.DSCP, 0, 63)},
		{"ecn", "mark packets as ECN-capable", boolean(&l.ECN)},
		{"max-message", "longest message", size(&l.MaxMessage, 4<<10, 1<<31)},
		{"max-cm-rate", "connection manager packets that a link accepts each second", number(&l.CMRate, 1, math.MaxInt32)},
	}
}

// settings binds every setting to its field of s.
func (s *Settings) settings() []setting {
	n, l := &s.Node, &s.Node.Limits
	count := func(p *int) value { return number(p, 1, 1<<24) }
	memory := func(p *int64) value { return size(p, 1<<20, 1<<46) }
	all := []setting{{keyInterface, "serve RoCE on this network interface; may be repeated", list(&s.interfaces, checkInterface)}}
	all = append(all, linkSettings(&s.link)...)
	return append(all, []setting{
		{"run-dir", "directory for the sockets", text(&n.RunDir, "DIR", checkRunDir)},
		{"group", "group that may use RDMA; without one, everybody if roced runs as root, and else roced's own group", text(&n.Group, "GROUP", checkGroup)},
		{"admin-group", "group that may capture, kill QPs, reload and profile, beside root and roced's user", text(&n.AdminGroup, "GROUP", checkGroup)},
		{"metrics-listen", "also serve Prometheus metrics on this TCP address", text(&n.MetricsListen, "HOST:PORT", checkListen)},
		{"pprof", "serve Go profiles wherever metrics are served", boolean(&n.Pprof)},
		{"log-level", "least severe messages to log", oneOf(&s.LogLevel, "debug", "info", "warn", "error")},
		{"log-format", "format of the log on standard error", oneOf(&s.LogFormat, "text", "json")},
		{"max-connections", "open devices and CM event channels on the node", count(&l.Connections)},
		{"max-client-connections", "open devices and CM event channels of one process", count(&l.ClientConnections)},
		{"max-qps", "QPs on the node", count(&l.QPs)},
		{"max-client-qps", "QPs of one process", count(&l.ClientQPs)},
		{"max-regions", "memory regions and windows on the node", count(&l.Regions)},
		{"max-client-regions", "memory regions and windows of one process", count(&l.ClientRegions)},
		{"max-client-objects", "PDs, CQs, SRQs, address handles, channels and multicast groups of one process, each", count(&l.ClientObjects)},
		{"max-ring-memory", "memory of all queues on the node", memory(&l.RingBytes)},
		{"max-client-ring-memory", "memory of the queues of one process", memory(&l.ClientRingBytes)},
		{"max-cm-ids", "CM listeners and connections on the node", count(&l.CMIDs)},
		{"max-client-cm-ids", "CM listeners and connections of one process", count(&l.ClientCMIDs)},
		{"max-cm-backlog", "connection requests that wait for one listener", count(&l.CMBacklog)},
		{"max-cm-half-open", "incoming connections being set up on one link", count(&l.CMHalfOpen)},
	}...)
}

func (s *Settings) limits() []setting {
	return slices.DeleteFunc(s.settings(), func(s setting) bool { return !strings.HasPrefix(s.key, "max-") })
}

func checkGroup(name string) error {
	_, err := settings.GroupID(name)
	return err
}
