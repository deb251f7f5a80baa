package abi

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"unsafe"

	"github.com/roced/roced/internal/rdma"
)

func TestRingEntriesMatchTheCHeaders(t *testing.T) {
	source := "#include <stddef.h>\n#include <infiniband/verbs.h>\n#include <rdma/ib_user_verbs.h>\n#include <rdma/rdma_user_rxe.h>\n"
	same := func(c string, value any) { source += fmt.Sprintf("_Static_assert(%s == %d, %[1]q);\n", c, value) }
	args := offsetIn[SendWQE]("Args")
	for member, offset := range map[string]uintptr{
		"wr.wr_id": offsetIn[SendWQE]("ID"), "wr.opcode": offsetIn[SendWQE]("Opcode"), "wr.send_flags": offsetIn[SendWQE]("Flags"),
		"wr.ex": offsetIn[SendWQE]("Imm"), "dma.length": offsetIn[SendWQE]("Length"), "dma.num_sge": offsetIn[SendWQE]("NumSGE"),
		"dma.sge": SendWQEBytes, "dma.inline_data": unsafe.Sizeof(SendWQE{}),
		"wr.wr.rdma.remote_addr": args, "wr.wr.rdma.rkey": args + offsetIn[RDMAArgs]("RKey"),
		"wr.wr.atomic.compare_add": args + offsetIn[AtomicArgs]("CompareAdd"), "wr.wr.atomic.swap": args + offsetIn[AtomicArgs]("Swap"),
		"wr.wr.atomic.rkey": args + offsetIn[AtomicArgs]("RKey"), "wr.wr.ud.remote_qkey": args + offsetIn[UDArgs]("QKey"),
		"wr.wr.ud.ah_num": args + offsetIn[UDArgs]("AH"), "wr.wr.mw.mr_lkey": args + offsetIn[BindArgs]("RegionKey"),
		"wr.wr.mw.mw_rkey": args + offsetIn[BindArgs]("WindowKey"), "wr.wr.mw.rkey": args + offsetIn[BindArgs]("NewKey"),
		"wr.wr.mw.access": args + offsetIn[BindArgs]("Access"),
	} {
		same("offsetof(struct rxe_send_wqe, "+member+")", offset)
	}
	for member, field := range map[string]string{
		"status": "Status", "opcode": "Opcode", "byte_len": "Length", "ex": "Imm", "qp_num": "QPN", "src_qp": "SrcQP",
		"wc_flags": "Flags", "sl": "SL", "port_num": "Port",
	} {
		same("offsetof(struct ib_uverbs_wc, "+member+")", offsetIn[rdma.WC](field))
	}
	for c, value := range map[string]any{
		"sizeof(struct ib_uverbs_wc)": unsafe.Sizeof(rdma.WC{}), "sizeof(struct ibv_wc)": WCBytes, "sizeof(struct rxe_sge)": SGEBytes,
		"offsetof(struct rxe_recv_wqe, dma.num_sge)": offsetIn[RecvWQE]("NumSGE"), "sizeof(struct rxe_recv_wqe)": RecvWQEBytes,
		"offsetof(struct rxe_queue_buf, producer_index)": offsetIn[ringHeader]("producer"),
		"offsetof(struct rxe_queue_buf, consumer_index)": offsetIn[ringHeader]("consumer"),
		"offsetof(struct rxe_queue_buf, data)":           RingHeaderBytes,

		"IBV_QPT_UD": rdma.QPTypeUD, "IBV_QPS_ERR": rdma.QPError, "IBV_QP_DEST_QPN": rdma.AttrDestQP, "IBV_QP_AV": rdma.AttrAV, "IBV_MTU_4096": rdma.MTU4096,
		"IBV_ACCESS_HUGETLB": rdma.AccessHugeTLB, "IBV_WR_SEND_WITH_INV": rdma.WRSendInv, "IBV_WR_ATOMIC_WRITE": rdma.WRAtomicWrite,
		"IBV_SEND_INLINE": rdma.SendInline, "IBV_WC_MW_BIND_ERR": rdma.WCBindError, "IBV_WC_RNR_RETRY_EXC_ERR": rdma.WCRNRRetryExceeded,
		"IBV_WC_GENERAL_ERR": rdma.WCGeneral, "IBV_WC_ATOMIC_WRITE": rdma.WCAtomicWrite, "IBV_WC_RECV_RDMA_WITH_IMM": rdma.WCRecvImm,
		"IBV_WC_WITH_INV": rdma.WCWithInv, "IBV_EVENT_SQ_DRAINED": rdma.EventSQDrained, "IBV_EVENT_QP_LAST_WQE_REACHED": rdma.EventLastWQEReached,
		"IBV_EVENT_GID_CHANGE": rdma.EventGIDChange,
	} {
		same(c, value)
	}
	compileStructs(t, source+"struct rxe_sge sge;\n")
}

func TestRingStaysInsideWhateverItsIndexesSay(t *testing.T) {
	mem := make([]byte, RingBytes(5, WCBytes))
	r := NewRing(mem, 5, WCBytes)
	r.header.producer.Store(0xfffffffe)
	r.header.consumer.Store(0x12345677)
	r.header.indexMask, r.header.log2SlotBytes = 0xffffffff, 31
	tail, ready := r.Peek()
	if r.Cap() != 7 || tail != 7 || ready != 7 || &r.Slot(tail + 1)[0] != &mem[RingHeaderBytes] || len(r.Slot(tail)) != 64 {
		t.Errorf("capacity %d, tail %d, %d ready", r.Cap(), tail, ready)
	}
	if _, err := OpenRing(mem); err == nil {
		t.Error("OpenRing took a header that does not fit its memory")
	}
}

// A lost doorbell would leave the worker asleep for good, and the test would time out.
func TestNoDoorbellIsLost(t *testing.T) {
	d := OpenDoorbells(make([]byte, DoorbellBytes))
	slots := []uint16{0, 63, 64, 511, 512, QPSlots - 1}
	wake, served := make(chan struct{}, 1), make(chan []uint16)
	const rounds = 20_000
	var worker sync.WaitGroup
	worker.Go(func() {
		for b, n := d.Bell(3), 0; n < rounds; {
			if rung := b.Take(nil); len(rung) > 0 {
				served <- rung
				n++
			} else if b.Sleep() {
				<-wake
				b.Wake()
			}
		}
	})
	for i := range rounds {
		slot := slots[i%len(slots)]
		if w, asleep := d.Ring(QPHandle(3, int(slot))); w != 3 {
			t.Fatalf("rang worker %d", w)
		} else if asleep {
			select {
			case wake <- struct{}{}:
			default:
			}
		}
		if got := <-served; !slices.Equal(got, []uint16{slot}) {
			t.Fatalf("rang slot %d, and the worker took %v", slot, got)
		}
	}
	worker.Wait()
}
