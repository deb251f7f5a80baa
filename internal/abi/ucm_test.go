package abi

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"reflect"
	"testing"
)

func TestUCMStructsMatchTheHeader(t *testing.T) {
	mirrors := map[string]any{
		"rdma_ucm_cmd_hdr": UCMHeader{}, "rdma_ucm_create_id": UCMCreateIDCmd{}, "rdma_ucm_create_id_resp": HandleResp{},
		"rdma_ucm_destroy_id": UCMIDCmd{}, "rdma_ucm_query": UCMIDCmd{}, "rdma_ucm_init_qp_attr": UCMIDCmd{}, "rdma_ucm_migrate_id": UCMIDCmd{},
		"rdma_ucm_resolve_route": UCMArgCmd{}, "rdma_ucm_listen": UCMArgCmd{}, "rdma_ucm_notify": UCMArgCmd{},
		"rdma_ucm_bind_ip": UCMBindCmd{}, "rdma_ucm_resolve_ip": UCMResolveCmd{}, "rdma_ucm_query_route_resp": UCMRouteResp{},
		"rdma_ucm_connect": UCMConnectCmd{}, "rdma_ucm_accept": UCMAcceptCmd{}, "rdma_ucm_reject": UCMRejectCmd{},
		"rdma_ucm_ud_param": UCMUDParam{}, "rdma_ucm_join_ip_mcast": UCMJoinCmd{}, "rdma_ucm_set_option": UCMOptionCmd{},
		"rdma_ucm_event_resp": UCMEventResp{}, "ib_uverbs_qp_attr": UCMQPAttrResp{},
		"rdma_ucm_bind": UCMBindAddrCmd{}, "rdma_ucm_resolve_addr": UCMResolveAddrCmd{}, "rdma_ucm_join_mcast": UCMJoinAddrCmd{},
		"rdma_ucm_query_addr_resp": UCMAddrResp{}, "rdma_ucm_query_path_resp": UCMPathResp{},
	}
	source := "#include <rdma/rdma_user_cm.h>\n"
	for name := range mirrors {
		source += fmt.Sprintf("struct %s use_%[1]s;\n", name)
	}
	structs := compileStructs(t, source)
	for name, value := range mirrors {
		if got, want := int64(binary.Size(value)), structs[name].Size(); got != want {
			t.Errorf("%T has %d bytes, and struct %s has %d", value, got, name, want)
		}
		members, fields := map[span]string{}, map[span]string{}
		flattenC(structs[name], 0, "", members)
		flattenGo(reflect.TypeOf(value), 0, fields)
		for place, field := range fields {
			if members[place] == "" && field != "Param" && place.size != int64(len(UCMStorage{})) { // unions in C
				t.Errorf("%T.%s is at %+v, where struct %s has no member", value, field, place, name)
			}
		}
	}
}

func TestUCMSockaddr(t *testing.T) {
	for _, text := range []string{"192.0.2.1:7471", "[2001:db8::1]:1", "[fe80::1%7]:65535"} {
		if a := netip.MustParseAddrPort(text); NewUCMSockaddr(a).AddrPort() != a {
			t.Errorf("%v came back as %v", a, NewUCMSockaddr(a).AddrPort())
		}
	}
}
