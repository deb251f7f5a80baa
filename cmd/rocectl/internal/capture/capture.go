// Package capture writes the frames that a node sends and receives as pcapng.
package capture

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/internal/version"
)

// Writer writes a pcapng file with an interface for each link.
type Writer struct {
	file       *pcapgo.NgWriter
	interfaces map[string]int
	snapLength int
}

// NewWriter starts a file whose first interface is netdev. It keeps the first
// snapLength bytes of each frame, or all if that is 0.
func NewWriter(out io.Writer, netdev string, snapLength int) (*Writer, error) {
	w := &Writer{interfaces: map[string]int{netdev: 0}, snapLength: snapLength}
	section := pcapgo.NgSectionInfo{Application: "rocectl " + version.String()}
	var err error
	w.file, err = pcapgo.NewNgWriterInterface(out, w.describe(netdev), pcapgo.NgWriterOptions{SectionInfo: section})
	if err != nil {
		return nil, err
	}
	return w, w.file.Flush()
}

func (w *Writer) describe(netdev string) pcapgo.NgInterface {
	return pcapgo.NgInterface{Name: netdev, LinkType: layers.LinkTypeEthernet, SnapLength: uint32(w.snapLength), TimestampResolution: 9}
}

// ErrEnded means that the stream of frames stopped.
var ErrEnded = errors.New("the capture ended because roced or the link went away")

// Copy writes frames from stream until it has written limit of them (0: no
// limit) or the stream ends. The file is complete after each frame, so that a
// program at the other end of a pipe shows it at once.
func (w *Writer) Copy(stream *admin.Capture, limit uint64) (written uint64, err error) {
	for ; limit == 0 || written < limit; written++ {
		f, err := stream.Next()
		if err != nil {
			return written, fmt.Errorf("%w (%w)", ErrEnded, err)
		}
		if err := cmp.Or(w.write(f), w.file.Flush()); err != nil {
			return written, err
		}
	}
	return written, nil
}

func (w *Writer) write(f admin.Frame) error {
	index, known := w.interfaces[f.Netdev]
	if !known {
		var err error
		index, err = w.file.AddInterface(w.describe(f.Netdev))
		if err != nil {
			return err
		}
		w.interfaces[f.Netdev] = index
	}
	kept := f.Data
	if w.snapLength > 0 {
		kept = kept[:min(len(kept), w.snapLength)]
	}
	flags := pcapgo.NgEpbFlags{Direction: pcapgo.NgEpbFlagDirectionInbound}
	if f.Outbound {
		flags.Direction = pcapgo.NgEpbFlagDirectionOutbound
	}
	info := gopacket.CaptureInfo{Timestamp: f.Time, InterfaceIndex: index, Length: len(f.Data), CaptureLength: len(kept)}
	return w.file.WritePacketWithOptions(info, kept, pcapgo.NgPacketOptions{Flags: &flags})
}
