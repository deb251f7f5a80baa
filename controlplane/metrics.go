package controlplane

import (
	"log/slog"
	"net/http"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/roced/roced/controlplane/internal/quota"
	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/version"
)

func metricsHandler(log *slog.Logger, nodes prometheus.Collector) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(nodes, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{
		MaxRequestsInFlight: 8, ErrorHandling: promhttp.ContinueOnError,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	})
}

// collector reads the node at each scrape. Its series are by link and never by
// QP or process, so clients cannot multiply them.
type collector struct{ node *Node }

// Describe sends nothing, because the counters come and go with the links.
func (collector) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (c collector) Collect(out chan<- prometheus.Metric) {
	// Labels are names and values in turn.
	emit := func(kind prometheus.ValueType, name, help string, value float64, labels ...string) {
		fixed := prometheus.Labels{}
		for pair := range slices.Chunk(labels, 2) {
			fixed[pair[0]] = pair[1]
		}
		desc := prometheus.NewDesc("roced_"+name, help, nil, fixed)
		metric, err := prometheus.NewConstMetric(desc, kind, value)
		if err != nil {
			metric = prometheus.NewInvalidMetric(desc, err)
		}
		out <- metric
	}
	const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue
	n := c.node
	emit(gauge, "build_info", "The version of roced, as a label.", 1, "version", version.String())
	emit(gauge, "client_connections", "Open connections of clients.", float64(n.sessions.Connections()))
	sessions := &n.sessions.Counters
	emit(counter, "client_blocking_commands_total", "Commands that a thread of their own waited for.", float64(sessions.BlockingCommands.Load()))
	emit(counter, "client_core_moves_total", "Times that such a thread was bound to its client's core.", float64(sessions.Moves.Load()))

	n.mu.RLock()
	defer n.mu.RUnlock()
	for _, l := range n.links {
		d := n.describe(l)
		on := []string{"link", d.Name, "netdev", d.Netdev}
		up := 0.0
		if d.State == admin.StateActive {
			up = 1
		}
		emit(gauge, "link_up", "1 if the link is served, its port is active, and it is not impaired.", up, on...)
		emit(gauge, "link_info", "How the link is served, as labels.", 1, append(on, "backend", d.Backend, "xdp_mode", d.XDPMode, "driver", d.Driver)...)
		emit(gauge, "link_active_mtu_bytes", "The largest RoCE payload of a packet.", float64(d.ActiveMTU), on...)

		if l.hardware != nil {
			counters, err := ask(n, n.kernel.Counters, l.hardware)
			if err != nil {
				n.log.Warn("collecting metrics", "err", err)
			}
			for name, value := range counters {
				emit(counter, "hardware_events_total", "A counter of the kernel's RDMA driver.", float64(value), append(on, "name", name)...)
			}
		}
		if l.software == nil {
			continue
		}
		for _, c := range l.software.counters() {
			emit(counter, c.Name+"_total", c.Help, float64(c.Value), on...)
		}
		used := n.verbs.Usage(l.name)
		emit(gauge, "contexts", "Times that clients have the device open.", float64(used[quota.Connections]), on...)
		emit(gauge, "queue_pairs", "Queue pairs of clients.", float64(used[quota.QueuePairs]), on...)
		emit(gauge, "regions", "Registered memory regions.", float64(used.Regions()), on...)
		emit(gauge, "region_bytes", "Registered memory, without on-demand regions.", float64(used[quota.RegionBytes]), on...)
		emit(gauge, "ring_bytes", "Memory of clients' queues.", float64(used[quota.RingBytes]), on...)
	}
}
