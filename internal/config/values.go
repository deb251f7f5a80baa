package config

import (
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// A value is a typed field that is read from, and shown as, text. Flags,
// variables and files all go through it, so they accept the same spellings.
// An error says what is allowed.
type value struct {
	set     func(string) error
	show    func() string
	kind    string // for --help
	allowed []string
}

func text(p *string, kind string, check func(string) error) value {
	return value{kind: kind, show: func() string { return *p }, set: func(s string) error {
		*p = s
		return check(s)
	}}
}

func oneOf(p *string, allowed ...string) value {
	return value{kind: strings.Join(allowed, "|"), allowed: allowed, show: func() string { return *p }, set: func(s string) error {
		*p = strings.ToLower(s)
		// Tools that follow YAML 1.1 rewrite a bare off and on as booleans.
		if word, ok := map[string]string{"false": "off", "true": "on"}[*p]; ok {
			*p = word
		}
		if !slices.Contains(allowed, *p) {
			return fmt.Errorf("use one of %s", strings.Join(allowed, ", "))
		}
		return nil
	}}
}

func boolean(p *bool) value {
	return value{kind: "bool", show: func() string { return strconv.FormatBool(*p) }, set: func(s string) error {
		switch strings.ToLower(s) {
		case "true", "on", "yes", "1":
			*p = true
		case "false", "off", "no", "0":
			*p = false
		default:
			return errors.New("use true or false")
		}
		return nil
	}}
}

type integer interface {
	~int | ~int64 | ~uint8 | ~uint32
}

// parseNumber reads decimal or 0x hexadecimal. A leading zero is not octal.
func parseNumber(s string) (int64, error) {
	if hex, ok := strings.CutPrefix(strings.ToLower(s), "0x"); ok {
		return strconv.ParseInt(hex, 16, 64)
	}
	return strconv.ParseInt(s, 10, 64)
}

func number[T integer](p *T, least, most int64) value {
	return value{kind: "N", show: func() string { return fmt.Sprint(*p) }, set: func(s string) error {
		n, err := parseNumber(s)
		if err != nil || n < least || n > most {
			return fmt.Errorf("use a whole number from %d to %d", least, most)
		}
		*p = T(n)
		return nil
	}}
}

const units = "KMGT"

var sizePattern = regexp.MustCompile(`(?i)^(\d+) ?(?:([KMGT])I?)?B?$`)

func size[T integer](p *T, least, most int64) value {
	return value{kind: "SIZE", show: func() string { return formatSize(int64(*p)) }, set: func(s string) error {
		if m := sizePattern.FindStringSubmatch(s); m != nil {
			shift := 0
			if m[2] != "" {
				shift = 10 * (1 + strings.Index(units, strings.ToUpper(m[2])))
			}
			if n, err := strconv.ParseInt(m[1], 10, 64); err == nil && n <= most>>shift && n<<shift >= least {
				*p = T(n << shift)
				return nil
			}
		}
		return fmt.Errorf("use a whole number of bytes, KiB, MiB, GiB or TiB, from %s to %s", formatSize(least), formatSize(most))
	}}
}

func formatSize(n int64) string {
	for i := len(units); i > 0; i-- {
		if n%(1<<(10*i)) == 0 {
			return fmt.Sprintf("%d%ciB", n>>(10*i), units[i-1])
		}
	}
	return fmt.Sprint(n)
}

// items splits a list at commas and white space.
func items(s string) []string {
	return strings.FieldsFunc(s, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

// list reads names. check returns a name's usual spelling; repeats are dropped.
func list(p *[]string, check func(string) (string, error)) value {
	return value{kind: "LIST", show: func() string { return strings.Join(*p, ",") }, set: func(s string) error {
		*p = nil
		for _, item := range items(s) {
			item, err := check(item)
			if err != nil {
				return err
			}
			if !slices.Contains(*p, item) {
				*p = append(*p, item)
			}
		}
		return nil
	}}
}

// maxCPUs is the size of the kernel's usual affinity mask.
const maxCPUs = 1024

func cpuList(p *[]int) value {
	show := func() string { return strings.Join(strings.Fields(strings.Trim(fmt.Sprint(*p), "[]")), ",") }
	return value{kind: "LIST", show: show, set: func(s string) error {
		*p = nil
		for _, item := range items(s) {
			from, to, isRange := strings.Cut(item, "-")
			if !isRange {
				to = from
			}
			first, err1 := strconv.Atoi(from)
			last, err2 := strconv.Atoi(to)
			if err1 != nil || err2 != nil || first > last || last >= maxCPUs || len(*p) >= maxCPUs {
				return fmt.Errorf("use CPU numbers below %d and ranges of them, such as 2,4-7", maxCPUs)
			}
			for cpu := first; cpu <= last; cpu++ {
				*p = append(*p, cpu)
			}
		}
		return nil
	}}
}

func checkInterface(name string) (string, error) {
	const longestAltName = 127
	bad := func(r rune) bool { return r == '/' || r == ':' || !unicode.IsPrint(r) }
	if len(name) > longestAltName || strings.ContainsFunc(name, bad) {
		return "", errors.New("use interface names as 'ip link' shows them")
	}
	return name, nil
}

func checkRunDir(dir string) error {
	const longest = 107 - len("/verbs.sock") // of a Unix socket's path
	if dir == "" || len(filepath.Clean(dir)) > longest {
		return fmt.Errorf("use a directory whose path has 1 to %d bytes", longest)
	}
	return nil
}

func checkListen(address string) error {
	if address == "" {
		return nil
	}
	_, port, err := net.SplitHostPort(address)
	if _, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil {
		return errors.New("use HOST:PORT, such as 127.0.0.1:9791, or :PORT for every address")
	}
	return nil
}
