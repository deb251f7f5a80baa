package main

import "testing"

func TestNames(t *testing.T) {
	for name, want := range map[string]string{
		"MaxCQs": "max_cqs", "QPSlots": "qp_slots", "LKey": "lkey", "PDHandle": "pd_handle", "SGEs": "sges",
		"QueryGIDsCmd": "query_gids_cmd", "log2SlotBytes": "log2_slot_bytes", "VerbPostSRQRecv": "verb_post_srq_recv", "QPAsleep": "qp_asleep",
	} {
		if got := snake(name); got != want {
			t.Errorf("%s becomes %s, want %s", name, got, want)
		}
	}
}
