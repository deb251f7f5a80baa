package abi

import (
	"encoding/binary"
	"reflect"
	"unsafe"
)

// flatBytes returns the memory of a struct that has no padding, which is then
// just what encoding/binary would make of it, field by field and far slower.
// A struct given by value is copied. Anything else gives nil.
func flatBytes(part any) []byte {
	v := reflect.ValueOf(part)
	if v.Kind() == reflect.Struct {
		copied := reflect.New(v.Type())
		copied.Elem().Set(v)
		v = copied
	}
	if v.Kind() != reflect.Pointer || v.Elem().Kind() != reflect.Struct || binary.Size(part) != int(v.Type().Elem().Size()) {
		return nil
	}
	return unsafe.Slice((*byte)(v.UnsafePointer()), v.Type().Elem().Size())
}
