package sysfs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
)

// portCounters gives InfiniBand's port counters in terms of a link's own.
// Those of a physical layer or a switch stay at 0.
func portCounters(own map[string]uint64) map[string]uint64 {
	const wordBytes = 4
	return map[string]uint64{
		"port_xmit_data":             own["sent_bytes"] / wordBytes,
		"port_rcv_data":              own["rcvd_bytes"] / wordBytes,
		"port_xmit_packets":          own["sent_pkts"],
		"port_rcv_packets":           own["rcvd_pkts"],
		"port_xmit_discards":         own["send_err"],
		"port_rcv_errors":            own["icrc_errors"] + own["malformed_pkts"],
		"port_rcv_constraint_errors": own["bad_pkey_pkts"],
		"link_downed":                own["link_downed"],

		"symbol_error": 0, "link_error_recovery": 0, "local_link_integrity_errors": 0, "port_rcv_remote_physical_errors": 0,
		"port_rcv_switch_relay_errors": 0, "port_xmit_constraint_errors": 0, "excessive_buffer_overrun_errors": 0,
		"port_xmit_wait": 0, "VL15_dropped": 0,
	}
}

// Count writes the link's counters, by name.
func (d *Device) Count(own map[string]uint64) error {
	if d.counts == nil {
		d.counts = map[string]uint64{}
	}
	errs := []error{d.count("hw_counters/lifespan", 0)} // how long a value is cached, in ms
	for name, value := range own {
		errs = append(errs, d.count("hw_counters/"+name, value))
	}
	for name, value := range portCounters(own) {
		errs = append(errs, d.count("counters/"+name, value))
	}
	return errors.Join(errs...)
}

// count writes over the old value, because programs keep a counter's file open.
func (d *Device) count(name string, value uint64) error {
	name = d.directory() + "/ports/1/" + name
	old, written := d.counts[name]
	var err error
	switch {
	case !written || value < old: // its text may be shorter
		err = d.Tree.write(name, entry{text: strconv.FormatUint(value, 10)}, d.Node())
	case value > old:
		var f *os.File
		f, err = os.OpenFile(filepath.Join(d.Tree.root, name), os.O_WRONLY, 0)
		if err == nil {
			_, err = fmt.Fprintln(f, value)
			err = errors.Join(err, f.Close())
		}
	}
	if err == nil {
		d.counts[name] = value
	}
	return err
}
