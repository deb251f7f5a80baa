package abi

import (
	"debug/dwarf"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

const commandHeaders = `
#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_rxe.h>
`

// A name that begins with "_" continues "ib_uverbs".
var commandStructs = map[string]any{
	"_cmd_hdr": CommandHeader{}, "_ex_cmd_hdr": ExCommandHeader{},
	"_async_event_desc": AsyncEventDesc{}, "_comp_event_desc": CompEventDesc{},
	"_get_context": ResponseCmd{}, "_get_context_resp": GetContextResp{},
	"_query_device": ResponseCmd{}, "_query_device_resp": QueryDeviceResp{},
	"_ex_query_device": ExQueryDeviceCmd{}, "_ex_query_device_resp": ExQueryDeviceResp{},
	"_query_port": QueryPortCmd{}, "_query_port_resp": QueryPortResp{},
	"_alloc_pd": ResponseCmd{}, "_alloc_pd_resp": HandleResp{}, "_dealloc_pd": HandleCmd{},
	"_reg_mr": RegMRCmd{}, "_reg_mr_resp": RegMRResp{}, "_dereg_mr": HandleCmd{},
	"_rereg_mr": ReregMRCmd{}, "_rereg_mr_resp": ReregMRResp{},
	"_alloc_mw": AllocMWCmd{}, "_alloc_mw_resp": AllocMWResp{}, "_dealloc_mw": HandleCmd{},
	"_create_comp_channel": ResponseCmd{},
	"_create_cq":           CreateCQCmd{}, "_create_cq_resp": CreateCQResp{},
	"_ex_create_cq": ExCreateCQCmd{}, "_ex_create_cq_resp": ExCreateCQResp{},
	"_resize_cq": ResizeCQCmd{}, "_resize_cq_resp": ResizeCQResp{},
	"_destroy_cq": ObjectCmd{}, "_destroy_cq_resp": DestroyCQResp{},
	"_create_ah": CreateAHCmd{}, "_create_ah_resp": HandleResp{}, "_destroy_ah": HandleCmd{},
	"_create_qp": CreateQPCmd{}, "_create_qp_resp": CreateQPResp{},
	"_ex_create_qp": ExCreateQPCmd{}, "_ex_create_qp_resp": ExCreateQPResp{},
	"_query_qp": QueryQPCmd{}, "_query_qp_resp": QueryQPResp{},
	"_modify_qp": ModifyQPCmd{}, "_ex_modify_qp": ExModifyQPCmd{}, "_ex_modify_qp_resp": ExResp{},
	"_destroy_qp": ObjectCmd{}, "_destroy_qp_resp": DestroyResp{},
	"_attach_mcast": McastCmd{}, "_detach_mcast": McastCmd{},
	"_open_xrcd": OpenXRCDCmd{}, "_open_qp": OpenQPCmd{},
	"_create_srq": CreateSRQCmd{}, "_create_xsrq": CreateXSRQCmd{}, "_create_srq_resp": CreateSRQResp{},
	"_modify_srq": ModifySRQCmd{}, "_query_srq": ObjectCmd{}, "_query_srq_resp": QuerySRQResp{},
	"_destroy_srq": ObjectCmd{}, "_destroy_srq_resp": DestroyResp{},

	"rxe_create_cq_resp": MMInfo{}, "rxe_resize_cq_resp": MMInfo{}, "rxe_create_ah_resp": AHNumberResp{},
	"rxe_create_qp_resp": RxeCreateQPResp{}, "rxe_create_srq_resp": RxeCreateSRQResp{},
}

// A name that begins with "_" continues "IB_USER_VERBS_CMD".
var commandValues = map[string]any{
	"_GET_CONTEXT": CmdGetContext, "_QUERY_DEVICE": CmdQueryDevice, "_QUERY_PORT": CmdQueryPort,
	"_ALLOC_PD": CmdAllocPD, "_DEALLOC_PD": CmdDeallocPD, "_CREATE_AH": CmdCreateAH, "_DESTROY_AH": CmdDestroyAH,
	"_REG_MR": CmdRegMR, "_DEREG_MR": CmdDeregMR, "_ALLOC_MW": CmdAllocMW, "_DEALLOC_MW": CmdDeallocMW,
	"_CREATE_COMP_CHANNEL": CmdCreateCompChannel, "_CREATE_CQ": CmdCreateCQ, "_RESIZE_CQ": CmdResizeCQ, "_DESTROY_CQ": CmdDestroyCQ,
	"_CREATE_QP": CmdCreateQP, "_QUERY_QP": CmdQueryQP, "_MODIFY_QP": CmdModifyQP, "_DESTROY_QP": CmdDestroyQP,
	"_ATTACH_MCAST": CmdAttachMcast, "_DETACH_MCAST": CmdDetachMcast, "_CREATE_SRQ": CmdCreateSRQ, "_MODIFY_SRQ": CmdModifySRQ,
	"_OPEN_XRCD": CmdOpenXRCD, "_CLOSE_XRCD": CmdCloseXRCD, "_OPEN_QP": CmdOpenQP,
	"_QUERY_SRQ": CmdQuerySRQ, "_DESTROY_SRQ": CmdDestroySRQ, "_CREATE_XSRQ": CmdCreateXSRQ, "_FLAG_EXTENDED": CmdExtended,
	"IBV_SRQ_MAX_WR": SRQAttrMaxWR, "IBV_SRQ_LIMIT": SRQAttrLimit, "IBV_PORT_DOWN": PortStateDown, "IBV_PORT_ACTIVE": PortStateActive,
	"_REREG_MR": CmdReregMR, "IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION": CQTimestamps,
	"IBV_REREG_MR_CHANGE_TRANSLATION": ReregTranslation, "IBV_REREG_MR_CHANGE_PD": ReregPD, "IBV_REREG_MR_CHANGE_ACCESS": ReregAccess,
	"IBV_ODP_SUPPORT": ODPSupported, "IBV_ODP_SUPPORT_IMPLICIT": ODPImplicit,
}

func offsetIn[T any](name string) uintptr {
	field, _ := reflect.TypeFor[T]().FieldByName(name)
	return field.Offset
}

func continued(prefix, name string) string {
	if strings.HasPrefix(name, "_") {
		return prefix + name
	}
	return name
}

// The C compiler checks the values, and its debug information gives the layouts.
// renamedFields gives the kernel's name for each field that has another here.
var renamedFields = map[string]string{"Number": "ah_num", "MissingOpcodes": "reserved"}

func TestCommandsMatchTheCHeaders(t *testing.T) {
	source := commandHeaders
	for name, value := range commandValues {
		source += fmt.Sprintf("_Static_assert(%s == %d, %[1]q);\n", continued("IB_USER_VERBS_CMD", name), value)
	}
	for name := range commandStructs {
		source += fmt.Sprintf("struct %s use_%[1]s;\n", continued("ib_uverbs", name))
	}
	structs := compileStructs(t, source)
	for name, value := range commandStructs {
		name = continued("ib_uverbs", name)
		if got, want := int64(binary.Size(value)), structs[name].Size(); got != want {
			t.Errorf("%T has %d bytes, and struct %s has %d", value, got, name, want)
		}
		members := map[span]string{}
		flattenC(structs[name], 0, "", members)
		fields := map[span]string{}
		flattenGo(reflect.TypeOf(value), 0, fields)
		for place, field := range fields {
			member := strings.ReplaceAll(members[place], "_", "")
			if name, renamed := renamedFields[field]; renamed && name == members[place] {
				continue
			}
			if !strings.EqualFold(field, member) && (field != "Handle" || !strings.HasSuffix(member, "handle")) {
				t.Errorf("%T.%s is at %+v, where struct %s has %q", value, field, place, name, members[place])
			}
		}
	}
}

type span struct{ offset, size int64 }

func compileStructs(t *testing.T, source string) map[string]*dwarf.StructType {
	t.Helper()
	object := filepath.Join(t.TempDir(), "headers.o")
	cc := exec.Command("cc", "-g", "-c", "-x", "c", "-o", object, "-")
	cc.Stdin = strings.NewReader(source)
	if out, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	f, err := elf.Open(object)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	data, err := f.DWARF()
	if err != nil {
		t.Fatal(err)
	}
	structs := map[string]*dwarf.StructType{}
	for entries := data.Reader(); ; {
		entry, err := entries.Next()
		if err != nil || entry == nil {
			return structs
		}
		if entry.Tag != dwarf.TagStructType {
			continue
		}
		if typ, err := data.Type(entry.Offset); err == nil {
			s := typ.(*dwarf.StructType)
			structs[s.StructName] = s
		}
	}
}

func flattenC(typ dwarf.Type, offset int64, name string, into map[span]string) {
	s, ok := typ.(*dwarf.StructType)
	if !ok {
		into[span{offset, typ.Size()}] = name
		return
	}
	for _, member := range s.Field {
		flattenC(member.Type, offset+member.ByteOffset, member.Name, into)
	}
}

// flattenGo follows Marshal, which adds no padding.
func flattenGo(typ reflect.Type, offset int64, into map[span]string) {
	for field := range typ.Fields() {
		size := int64(binary.Size(reflect.New(field.Type).Interface()))
		switch {
		case field.Name == "_":
		case field.Type.Kind() == reflect.Struct:
			flattenGo(field.Type, offset, into)
		default:
			into[span{offset, size}] = field.Name
		}
		offset += size
	}
}
