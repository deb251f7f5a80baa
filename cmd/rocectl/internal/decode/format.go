package decode

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/roced/roced/internal/wire"
)

// A field is one item of a packet's description, in text and in JSON.
type field struct {
	name  string
	value any
}

// hex is a number that people read in hexadecimal. In JSON it is a number.
type hex uint64

func (h hex) String() string { return fmt.Sprintf("%#x", uint64(h)) }

// The parts of a management datagram that say which CM message it is.
var (
	madClass     = wire.Bits(1, 0, 8)
	madAttribute = wire.Bits(16, 0, 16)
	rejectReason = wire.Bits(24+10, 0, 16)

	cmMessages = map[uint64]string{
		0x10: "REQ", 0x11: "MRA", 0x12: "REJ", 0x13: "REP", 0x14: "RTU", 0x15: "DREQ", 0x16: "DREP",
		0x17: "SIDR_REQ", 0x18: "SIDR_REP", 0x19: "LAP", 0x1a: "APR",
	}
)

const (
	cmClass   = 7
	madPrefix = 24 + 12 // as far as the reject reason
)

func (p *Packet) isCM() bool {
	return p.DestQP == wire.GSI && len(p.Payload) >= madPrefix && madClass.Get(p.Payload) == cmClass
}

// details lists the flags that are set and the extension headers' fields.
func (p *Packet) details() (fields []field) {
	add := func(when bool, more ...field) {
		if when {
			fields = append(fields, more...)
		}
	}
	add(p.AckReq, field{"ack_req", true})
	add(p.Solicited, field{"solicited", true})
	add(p.MigReq, field{"mig_req", true})
	add(p.FECN, field{"fecn", true})
	add(p.BECN, field{"becn", true})
	var m wire.Mask
	if p.hasExtensions {
		m = p.Mask()
	}
	add(m.Has(wire.HasXRCETH), field{"srq", p.SRQ})
	add(m.Has(wire.HasDETH), field{"qkey", hex(p.QKey)}, field{"src_qp", p.SrcQP})
	add(m.Has(wire.HasFETH), field{"placement", p.Placement}, field{"level", p.Level})
	add(m.Has(wire.HasRETH|wire.HasAtomicETH), field{"va", hex(p.Addr)}, field{"rkey", hex(p.RKey)})
	add(m.Has(wire.HasRETH), field{"dma_len", p.Length})
	add(m.Has(wire.HasAtomicETH), field{"swap_add", hex(p.SwapAdd)}, field{"compare", hex(p.Compare)})
	add(m.Has(wire.HasAETH), field{"syndrome", hex(p.Syndrome)}, field{"msn", p.MSN})
	add(m.Has(wire.HasAETH) && !p.Syndrome.IsAck(), field{"nak", p.Syndrome.String()})
	add(m.Has(wire.HasAtomicAckETH), field{"original", hex(p.Original)})
	add(m.Has(wire.HasImm), field{"imm", hex(p.Imm)})
	add(m.Has(wire.HasIETH), field{"invalidate_rkey", hex(p.InvalidateKey)})
	if p.isCM() {
		message, known := cmMessages[madAttribute.Get(p.Payload)]
		add(known, field{"cm", message})
		add(message == "REJ", field{"reason", rejectReason.Get(p.Payload)})
	}
	add(len(p.Tunnels) > 0, field{"tunnel", strings.Join(p.Tunnels, ",")})
	add(p.Note != "", field{"note", p.Note})
	return fields
}

// MarshalJSON gives a flat object. What the capture does not tell is null.
func (p *Packet) MarshalJSON() ([]byte, error) {
	object := map[string]any{
		"frame": p.Frame, "time": p.Time.Format(time.RFC3339Nano), "src": p.Src, "dst": p.Dst,
		"opcode": nil, "name": nil, "dest_qp": nil, "psn": nil, "payload_len": nil, "icrc_ok": nil,
	}
	if p.hasBTH {
		object["opcode"], object["name"], object["dest_qp"], object["psn"] = p.Opcode, p.Opcode.String(), p.DestQP, p.PSN
	}
	if p.hasExtensions {
		object["payload_len"] = p.PayloadLen
	}
	if p.ICRC != ICRCUnknown {
		object["icrc_ok"] = p.ICRC == ICRCGood
	}
	for _, f := range p.details() {
		object[f.name] = f.value
	}
	return json.Marshal(object)
}

// Table prints packets as they come, so its columns' widths are fixed, but for
// the addresses', which grow to the longest so far.
type Table struct {
	Out io.Writer

	start   time.Time
	address int
}

// Print adds a packet's row.
func (t *Table) Print(p *Packet) error {
	src, dst := p.Src.String(), p.Dst.String()
	first := t.address == 0
	t.address = max(t.address, len(src), len(dst), len("SRC"))
	row := func(frame, at any, src, dst string, name, qp, psn, length, icrc any, details string) error {
		line := fmt.Sprintf("%-6v %-10v %-*s %-*s %-19v %-8v %-8v %-5v %-4v %s", frame, at, t.address, src, t.address, dst, name, qp, psn, length, icrc, details)
		_, err := fmt.Fprintln(t.Out, strings.TrimRight(line, " "))
		return err
	}
	if first {
		t.start = p.Time
		if err := row("FRAME", "TIME", "SRC", "DST", "OPCODE", "DEST-QP", "PSN", "LEN", "ICRC", "DETAILS"); err != nil {
			return err
		}
	}
	var details []string
	for _, f := range p.details() {
		switch f.name {
		case "nak", "note":
			details = append(details, fmt.Sprintf("(%v)", f.value))
		default:
			details = append(details, strings.TrimSuffix(fmt.Sprintf("%s=%v", f.name, f.value), "=true"))
		}
	}
	var name, qp, psn, length any = "-", "-", "-", "-"
	if p.hasBTH {
		name, qp, psn = p.Opcode, p.DestQP, p.PSN
	}
	if p.hasExtensions {
		length = p.PayloadLen
	}
	return row(p.Frame, fmt.Sprintf("%.6f", p.Time.Sub(t.start).Seconds()), src, dst, name, qp, psn, length, p.ICRC, strings.Join(details, " "))
}
