package main

import (
	"fmt"
	"slices"
)

// A row is one line of the report: a figure, and what it is held against.
type row struct {
	name, what  string
	value, base figure  // base may be empty
	must, goal  float64 // for the ratio, or for the value if there is no base; 0 for none
	lower       bool    // lower is better
	asSpeed     bool    // the figures are times, and the ratio is base over value, so higher is better for that
	negligible  float64 // -against takes all values below this as equal
	size        int     // of a message, in the rows that are plotted
}

// A figure is one number of a probe's reading.
type figure struct {
	run
	unit string
}

func (p *probe) in(unit string) figure { return figure{run{probe: p}, unit} }

const bulk, small, native, shared, checked = 64 << 10, 64, "--xdp-mode native", "--share-pages", "--check"

// stockRows are those of unmodified programs.
func stockRows(tcpBW, tcpLat figure) []row {
	var (
		sendLat         = stock{program: "ib_send_lat", size: small}.probe()
		writeBW         = stock{program: "ib_write_bw", size: bulk}.probe().in(gbps)
		writeRate       = stock{program: "ib_write_bw", size: small}.probe().in(mpps)
		rpc50           = rpc("rdma", 50, "").in(perSecond)
		mpiRDMA, mpiTCP = mpi(true), mpi(false)
	)
	bandwidth := func(s stock) figure { return s.probe().in(gbps) }
	return []row{
		{name: "rpc_1", what: "request and reply, 1 connection", value: rpc("rdma", 1, "").in(perSecond), base: rpc("tcp", 1, "").in(perSecond)},
		{name: "rpc_50", what: "the same, 50 connections", value: rpc50, base: rpc("tcp", 50, "").in(perSecond)},
		{name: "ib_send_lat", what: "perftest, 64 B, median", value: sendLat.in(micros), base: tcpLat, lower: true},
		{name: "ib_send_lat_tail", what: "its 99th percentile", value: sendLat.in(tailMicros), base: sendLat.in(micros), lower: true},
		{name: "ib_send_lat_service", what: "the median, daemons as under systemd", value: stock{program: "ib_send_lat", size: small, service: true}.probe().in(micros), base: tcpLat, lower: true},
		{name: "ib_write_lat", what: "perftest, 64 B, median", value: stock{program: "ib_write_lat", size: small}.probe().in(micros), base: tcpLat, lower: true},
		{name: "qperf_rc_lat", what: "qperf, 64 B, mean", value: qperfRC().in(micros), base: tcpLat, lower: true},
		{name: "ib_write_bw", what: "perftest, 64 KiB", value: writeBW, base: tcpBW},
		{name: "ib_read_bw", what: "perftest, 64 KiB", value: bandwidth(stock{program: "ib_read_bw", size: bulk}), base: tcpBW},
		{name: "ib_write_bw_service", what: "daemons as under systemd", value: bandwidth(stock{program: "ib_write_bw", size: bulk, service: true}), base: tcpBW},
		{name: "ib_read_bw_service", what: "daemons as under systemd", value: bandwidth(stock{program: "ib_read_bw", size: bulk, service: true}), base: tcpBW},
		{name: "ib_send_bw_service", what: "daemons as under systemd", value: bandwidth(stock{program: "ib_send_bw", size: bulk, service: true}), base: tcpBW},
		{name: "ib_write_bw_local", what: "both ends on one host", value: bandwidth(stock{program: "ib_write_bw", size: bulk, local: true}), base: tcpBW},
		{name: "ib_write_bw_shared", what: "perftest, 64 KiB, shared pages", value: bandwidth(stock{program: "ib_write_bw", size: bulk, flags: shared}), base: tcpBW},
		{name: "ib_write_bw_4K", what: "perftest, 4 KiB", value: bandwidth(stock{program: "ib_write_bw", size: 4 << 10}), base: tcp("tcp_bw", 4<<10, "").in(gbps)},
		{name: "ib_write_rate", what: "perftest, 64 B", value: writeRate, base: ceiling("frame_rate").in(mpps)},
		{name: "ucmatose", what: "1,000 connections, from start to exit", value: ucmatose(1000).in(perSecond)},
		{name: "mpi_pingpong", what: "Open MPI, 64 B, one way, median", value: mpiRDMA.in(pingSmall), base: mpiTCP.in(pingSmall), lower: true},
		{name: "mpi_allreduce", what: "Open MPI, 64 KiB, 2 ranks, median", value: mpiRDMA.in(allReduce), base: mpiTCP.in(allReduce), lower: true},
		{name: "check_rpc_50", what: "rpc_50 with --check", value: rpc("rdma", 50, checked).in(perSecond), base: rpc50, must: 0.5},
		{name: "check_send_lat", what: "ib_send_lat with --check", value: stock{program: "ib_send_lat", size: small, flags: checked}.probe().in(micros), base: sendLat.in(micros), must: 2, lower: true},
		{name: "check_write_bw", what: "ib_write_bw with --check", value: bandwidth(stock{program: "ib_write_bw", size: bulk, flags: checked}), base: writeBW, must: 0.5},
		{name: "check_write_rate", what: "the same, 64 B", value: stock{program: "ib_write_bw", size: small, flags: checked}.probe().in(mpps), base: writeRate, must: 0.5},
	}
}

func allRows() []row {
	var (
		tcpBW, tcpLat = ceiling("tcp_bw").in(gbps), ceiling("tcp_lat").in(micros)
		frame1024     = ceiling("frame_bw_1024").in(gbps)
		frame4096     = ceiling("frame_bw_4096").in(gbps)
		write         = perf{test: "write_bw", size: bulk}.probe()
		rxeBW         = rxeInGuest(bulk).in(gbps)
	)
	rows := labRows()
	for _, c := range []struct {
		mtu, payload int
		base         figure
	}{{1500, 1024, frame1024}, {4200, 4096, frame4096}} {
		for _, op := range []string{"write", "read"} {
			test := stock{program: "ib_" + op + "_bw", size: bulk, roced: native, mtu: c.mtu}
			rows = append(rows, row{
				name: fmt.Sprint("native_ib_", op, "_", c.payload), what: fmt.Sprint("perftest, 64 KiB, native XDP, MTU ", c.mtu),
				value: test.probe().in(gbps), base: c.base, must: 0.85, goal: 1,
			})
		}
	}
	rows = slices.Concat(rows, stockRows(tcpBW, tcpLat), []row{
		{name: "idle_cpu", what: "a daemon whose client is silent", value: idle().in(percentCPU), must: 1, lower: true, negligible: 0.5},
		{name: "write_bw", what: "rocectl perf, 64 KiB", value: write.in(gbps), base: tcpBW, must: 0.65, goal: 1},
		{name: "send_bw", what: "rocectl perf, 64 KiB", value: perf{test: "send_bw", size: bulk}.probe().in(gbps), base: tcpBW, must: 0.65, goal: 1},
		{name: "read_bw", what: "rocectl perf, 64 KiB", value: perf{test: "read_bw", size: bulk}.probe().in(gbps), base: tcpBW},
		{name: "many_qps", what: "write_bw on 1,000 QPs", value: perf{test: "write_bw", size: bulk, qps: 1000}.probe().in(gbps), base: write.in(gbps), must: 0.8, goal: 0.95},
		{name: "socket_bw", what: "write_bw, XDP off", value: perf{test: "write_bw", size: bulk, roced: "--xdp-mode off"}.probe().in(gbps), base: tcpBW},
		{name: "write_rate", what: "write_bw, 64 B", value: perf{test: "write_bw", size: small}.probe().in(mpps), base: ceiling("frame_rate").in(mpps), must: 4, goal: 10},
		{name: "native_1024", what: "write_bw, native XDP", value: perf{test: "write_bw", size: bulk, roced: native}.probe().in(gbps), base: frame1024, must: 0.8, goal: 0.95},
		{name: "native_4096", what: "the same, MTU 4200", value: perf{test: "write_bw", size: bulk, roced: native, mtu: 4200}.probe().in(gbps), base: frame4096, must: 0.8, goal: 0.95},
		{name: "embedded_lat", what: "write_lat, embedded, native XDP", value: perf{test: "write_lat", size: small, roced: native, embedded: true}.probe().in(micros), base: ceiling("frame_lat").in(micros), must: 1.7, goal: 1.2, lower: true},
		{name: "connect_rate", what: "connections set up and closed, 16 at once", value: connections(16).in(perSecond), must: 1000},
		{name: "connect_serial", what: "the same, one after the other", value: connections(1).in(perSecond)},
		{name: "train_ceiling", what: "raw trains into AF_XDP", value: ceiling("train_bw_1024").in(gbps), base: tcpBW},
	}, pathRows())
	for _, mode := range []string{"auto", "native", "off"} {
		rows = append(rows, row{name: "tcp_beside_" + mode, what: "TCP beside an idle roced", value: tcp("tcp_bw", bulk, "--xdp-mode "+mode).in(gbps), base: tcpBW})
	}
	for _, size := range []int{64, 512, 4 << 10, 16 << 10, 64 << 10, 1 << 20} {
		ours, theirs := perf{test: "write_bw", size: size}.probe(), tcp("tcp_bw", size, "")
		if size == bulk {
			ours = write
		}
		rows = append(rows,
			row{name: "size_bw_" + sizeName(size), what: "write_bw", value: ours.in(gbps), base: theirs.in(gbps), size: size},
			row{name: "size_cpu_" + sizeName(size), what: "its CPU time, both ends", value: ours.in(cpuPerGB), base: theirs.in(cpuPerGB), size: size, lower: true})
	}
	for _, size := range []int{64, 1 << 10, 8 << 10, 64 << 10} {
		rows = append(rows, row{
			name: "size_lat_" + sizeName(size), what: "send_lat", size: size, lower: true,
			value: perf{test: "send_lat", size: size}.probe().in(micros), base: tcp("tcp_lat", size, "").in(micros),
		})
	}
	return append(rows,
		row{name: "guest_bw", what: "ib_write_bw, 64 KiB, emulated", value: rocedInGuest(bulk, "").in(gbps), base: rxeBW},
		row{name: "guest_bw_shared", what: "the same, shared pages", value: rocedInGuest(bulk, shared).in(gbps), base: rxeBW},
		row{name: "guest_rate", what: "ib_write_bw, 64 B, emulated", value: rocedInGuest(small, "").in(mpps), base: rxeInGuest(small).in(mpps)})
}

func sizeName(bytes int) string {
	switch {
	case bytes >= 1<<20:
		return fmt.Sprint(bytes>>20, "M")
	case bytes >= 1<<10:
		return fmt.Sprint(bytes>>10, "K")
	}
	return fmt.Sprint(bytes)
}
