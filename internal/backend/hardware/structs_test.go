package hardware

import (
	"fmt"
	"os/exec"
	"reflect"
	"strings"
	"testing"
)

func TestStructsMatchHeaders(t *testing.T) {
	var c strings.Builder
	c.WriteString("#include <stddef.h>\n#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n")
	assert := func(format string, args ...any) {
		fmt.Fprintf(&c, "_Static_assert(%s, %[1]q);\n", fmt.Sprintf(format, args...))
	}
	fields := func(name string, typ reflect.Type) {
		for _, f := range reflect.VisibleFields(typ) {
			if member := f.Tag.Get("c"); member != "" {
				assert("offsetof(struct %s, %s) == %d", name, member, f.Offset)
				assert("sizeof(((struct %s *)0)->%s) == %d", name, member, f.Type.Size())
			}
		}
	}
	for name, ours := range map[string]any{
		"ibv_context": cContext{}, "ibv_comp_channel": cChannel{}, "ibv_mr": cMR{}, "ibv_mw": cMW{}, "ibv_cq": cCQ{}, "ibv_qp": cQP{},
		"rdma_cm_id": cCMID{}, "rdma_cm_event": cCMEvent{},
	} {
		fields(name, reflect.TypeOf(ours))
	}
	for name, ours := range map[string]any{
		"ibv_port_attr": cPortAttr{}, "ibv_device_attr_ex": cDeviceAttr{}, "ibv_gid_entry": cGIDEntry{}, "ibv_async_event": cAsyncEvent{},
		"ibv_ah_attr": cAHAttr{}, "ibv_srq_attr": cSRQAttr{}, "ibv_srq_init_attr": cSRQInit{}, "ibv_qp_init_attr": cQPInit{},
		"ibv_qp_attr": cQPAttr{}, "ibv_recv_wr": cWR{}, "ibv_send_wr": cSendWR{}, "ibv_mw_bind_info": cBindInfo{},
		"ibv_mw_bind": cMWBind{}, "ibv_wc": cWC{}, "rdma_conn_param": cConnParam{}, "rdma_ud_param": cUDParam{},
	} {
		fields(name, reflect.TypeOf(ours))
		relation := "=="
		if name == "ibv_port_attr" || name == "ibv_device_attr_ex" { // they grow, and the calls that we use fill only this much
			relation = ">="
		}
		assert("sizeof(struct %s) %s %d", name, relation, reflect.TypeOf(ours).Size())
	}
	opcode, _ := reflect.TypeFor[cWR]().FieldByName("opcode")
	assert("offsetof(struct ibv_send_wr, opcode) == %d", opcode.Offset)
	assert("offsetof(struct verbs_context, context) - offsetof(struct verbs_context, query_device_ex) == %d", queryDeviceBefore)

	cc := exec.Command("cc", "-fsyntax-only", "-x", "c", "-")
	cc.Stdin = strings.NewReader(c.String())
	if out, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}
