package ids

import "testing"

func TestNumbersAreScatteredAndDoNotComeBack(t *testing.T) {
	table, seen := New[int](), map[uint32]bool{}
	var live []uint32
	near := 0
	for i := range 100_000 {
		id, ok := table.Add()
		if !ok || seen[id] || id < lowest || id > highest {
			t.Fatalf("number %d is %#x (ok %v, seen before %v)", i, id, ok, seen[id])
		}
		if n := len(live); n > 0 && id-live[n-1]+256 < 512 {
			near++
		}
		seen[id] = true
		table.Set(id, i)
		live = append(live, id)
		if i%3 != 0 {
			table.Delete(live[0])
			if table.Get(live[0]) != nil {
				t.Fatalf("%#x outlived its deletion", live[0])
			}
			live = live[1:]
		}
	}
	for i, id := range live {
		if v := table.Get(id); v == nil || *v != 100_000-len(live)+i {
			t.Fatalf("%#x has lost its value", id)
		}
	}
	if near > 50 {
		t.Errorf("%d numbers lie within 256 of the one before; chance gives 3", near)
	}
	if other := New[int](); other.permute(1) == table.permute(1) && other.permute(2) == table.permute(2) {
		t.Error("two tables give the same numbers")
	}
}
