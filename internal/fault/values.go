package fault

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The values that terms take. Each parser also returns the value in its one form. Its error follows the name of the term.

func parseChance(value string) (float64, string, error) {
	number, isPercent := strings.CutSuffix(value, "%")
	percent, err := strconv.ParseFloat(number, 64)
	if err != nil || !isPercent || !(percent > 0 && percent <= 100) {
		return 0, "", errors.New("needs a percentage above 0% and up to 100%")
	}
	return percent / 100, strconv.FormatFloat(percent, 'f', -1, 64) + "%", nil
}

func parseTime(value string, limit time.Duration) (time.Duration, string, error) {
	d, err := time.ParseDuration(strings.ToLower(value))
	if err != nil || d <= 0 || d > limit {
		return 0, "", fmt.Errorf("needs a time with its unit (us, ms or s), above 0 and up to %v", limit)
	}
	return d, strings.Replace(d.String(), "µ", "u", 1), nil
}

func parseRate(value string) (float64, string, error) {
	value = strings.TrimSuffix(strings.ToLower(value), "/s")
	for unit, scale := range map[string]float64{"kbit": 1e3, "mbit": 1e6, "gbit": 1e9} {
		number, hasUnit := strings.CutSuffix(value, unit)
		if n, err := strconv.ParseFloat(number, 64); hasUnit && err == nil && n*scale >= 1e3 && n*scale <= 1e12 {
			return n * scale, strconv.FormatFloat(n, 'f', -1, 64) + unit, nil
		}
	}
	return 0, "", errors.New("needs a rate in kbit, mbit or gbit, from 1kbit to 1000gbit")
}

// parseNumber takes decimal, or hexadecimal after 0x. A leading zero does not make it octal.
func parseNumber(value string, bits int) (uint64, error) {
	if digits, isHex := strings.CutPrefix(strings.ToLower(value), "0x"); isHex {
		return strconv.ParseUint(digits, 16, bits)
	}
	return strconv.ParseUint(value, 10, bits)
}

// parseRange takes 3, 3-5 or 3-, whose last is 0.
func parseRange(value string) (first, last uint64, form string, err error) {
	from, to, isRange := strings.Cut(value, "-")
	first, err = parseNumber(from, 63)
	last, form = first, strconv.FormatUint(first, 10)
	if isRange {
		last, form = 0, form+"-"
	}
	if err == nil && to != "" {
		last, err = parseNumber(to, 63)
		form += strconv.FormatUint(last, 10)
	}
	if err != nil || first == 0 || to != "" && last < first {
		return 0, 0, "", errors.New("needs a number from 1 on, or a range such as 3-5 or 3-")
	}
	return first, last, form, nil
}

func parseReason(value string) (uint32, string, error) {
	const consumerReject = 28 // the reason that rdma_reject gives
	if value == "" {
		return consumerReject, "", nil
	}
	reason, err := parseNumber(value, 16)
	if err != nil || reason == 0 {
		return 0, "", errors.New("needs the number of a reason for rejection, from 1 to 65535")
	}
	return uint32(reason), strconv.Itoa(int(reason)), nil
}

// parseName takes a name in any case, with or without its prefix, or its number.
func parseName[T ~uint32](value, prefix string, names map[string]T) (uint32, string, error) {
	value = strings.TrimPrefix(identifier(value), prefix)
	for name, code := range names {
		if value == name || value == strconv.Itoa(int(code)) {
			return uint32(code), strings.ToUpper(name), nil
		}
	}
	return 0, "", fmt.Errorf("needs one of %s", strings.ToUpper(list(names)))
}

func identifier(value string) string { return strings.ReplaceAll(strings.ToLower(value), "-", "_") }

func list[K ~string, V any](names map[K]V) string { return join(slices.Sorted(maps.Keys(names))) }

func join[S ~string](names []S) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(names), "[]"), " ", ", ")
}

var errnoAliases = map[string]string{"EOPNOTSUPP": "ENOTSUP", "EWOULDBLOCK": "EAGAIN"}

func parseErrno(value string) (uint32, string, error) {
	value = strings.ToUpper(value)
	for errno := unix.EPERM; errno <= unix.EHWPOISON; errno++ {
		if name := unix.ErrnoName(errno); name != "" && slices.Contains([]string{value, errnoAliases[value]}, name) {
			return uint32(errno), value, nil
		} else if name != "" && value == strconv.Itoa(int(errno)) {
			return uint32(errno), name, nil
		}
	}
	return 0, "", errors.New("needs the name or number of an errno")
}

func parseVerb(value string) (Verb, error) {
	name, verbs := Verb(strings.TrimSuffix(identifier(value), "_ex")), slices.Concat(ProgramVerbs, DaemonVerbs)
	for _, verb := range []Verb{name, "ibv_" + name, "rdma_" + name} {
		if slices.Contains(verbs, verb) {
			return verb, nil
		}
	}
	return "", fmt.Errorf("needs one of %s", join(verbs))
}

func parseOpcode(value string, allowed opcodes) (opcodes, string, error) {
	name := strings.TrimPrefix(strings.TrimPrefix(identifier(value), "ibv_wr_"), "rdma_")
	if op := opcodeNames[name]; op&allowed != 0 {
		return op, name, nil
	}
	names := maps.Clone(opcodeNames)
	maps.DeleteFunc(names, func(_ string, op opcodes) bool { return op&allowed == 0 })
	return 0, "", fmt.Errorf("needs one of %s", list(names))
}
