package wire

import (
	"reflect"
	"testing"
)

func TestReportSurvivesTheWireAndLeadsNoTrain(t *testing.T) {
	want := Report{Number: 1, Greeting: 2, Duplicates: 3, Horizon: Mask24, Held: []uint64{1 << 63, 5}}
	sent := Packet{Opcode: OpAck, Syndrome: AckSelective, Payload: want.Append(nil)}
	b := append(sent.Append(nil), make([]byte, ICRCLen)...)
	var p Packet
	var got Report
	if p.Parse(b) != nil || !p.IsReport() || got.Parse(p.Payload) != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if sent.CanLead(1024) || SegmentSize(b, 1024) != 0 {
		t.Error("a report can lead a train")
	}
	if got.Parse(p.Payload[:8]) == nil || got.Parse(p.Payload[:20]) == nil {
		t.Error("a report that is cut short was taken")
	}
}
