package fault

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/roced/roced/internal/wire"
)

// A fault is written as terms with commas between them, in any order: loss=1%,host=h2,opcode=write.
// A term is a kind, or a key that narrows. Several kinds make several faults with the same keys.

// rule is what can be written with a kind.
type rule struct {
	example string
	keys    string // beside those that every kind takes
	opcodes opcodes
}

const (
	commonKeys = "host after for"
	callKeys   = "link peer process nth probability seed"
	packetKeys = "link peer process qp opcode nth seed"

	maxDelay = 10 * time.Second
	maxWait  = 1000 * time.Hour
)

var rules = map[Kind]rule{
	Loss:      {"loss=1%,host=h2,opcode=write", packetKeys, packetOpcodes},
	Delay:     {"delay=2ms", packetKeys, packetOpcodes},
	Jitter:    {"jitter=500us", packetKeys, packetOpcodes},
	Reorder:   {"reorder=5%", packetKeys, packetOpcodes},
	Duplicate: {"duplicate=1%", packetKeys, packetOpcodes},
	Corrupt:   {"corrupt=0.1%", packetKeys, packetOpcodes},
	Rate:      {"rate=100mbit", "link peer process qp opcode", packetOpcodes},
	Partition: {"partition,host=h1,peer=h2,for=3s", "link peer process qp traffic", 0},
	PortDown:  {"port-down,host=h2,after=1s,for=2s", "link traffic", 0},
	PowerOff:  {"power-off,host=h2,after=1s,for=2s", "", 0},
	Freeze:    {"freeze,host=h2,after=1s,for=2s", "", 0},
	Errno:     {"errno=ENOMEM,verb=ibv_reg_mr,nth=3", callKeys + " qp verb", 0},
	Status:    {"status=REM_ACCESS_ERR,opcode=write,nth=100", callKeys + " qp opcode", requestOpcodes},
	RNR:       {"rnr,nth=1-3", packetKeys, opSend | opWrite},
	CMReject:  {"cm-reject=28,nth=1", callKeys, 0},
	CMTimeout: {"cm-timeout,peer=h2", callKeys, 0},
	Event:     {"event=QP_FATAL,verb=ibv_post_send,nth=10", callKeys + " qp verb", 0},
}

// keys are in the order in which a fault's one form has them.
var keys = []string{"verb", "host", "link", "peer", "process", "qp", "opcode", "traffic", "nth", "probability", "after", "for", "seed"}

// setValue applies the value of the fault's kind, and returns its one form.
func (s *spec) setValue(value string) (form string, err error) {
	switch s.kind {
	case Loss, Reorder, Duplicate, Corrupt, RNR:
		if value != "" || s.kind != RNR {
			s.chance, form, err = parseChance(value)
		}
	case Delay, Jitter:
		s.time, form, err = parseTime(value, maxDelay)
	case Rate:
		s.rate, form, err = parseRate(value)
	case Errno:
		s.code, form, err = parseErrno(value)
	case Status:
		s.code, form, err = parseName(value, "ibv_wc_", statusNames)
	case Event:
		s.code, form, err = parseName(value, "ibv_event_", eventNames)
	case CMReject:
		s.code, form, err = parseReason(value)
	default:
		if value != "" {
			err = errors.New("takes no value")
		}
	}
	return form, err
}

// hostTable has the addresses of each host that a fault can name.
type hostTable map[string][]netip.Addr

type term struct{ name, value string }

func (t term) String() string {
	if t.value == "" {
		return t.name
	}
	return t.name + "=" + t.value
}

// maxText bounds what one fault can make a node keep.
const maxText = 1024

var spacedEquals = regexp.MustCompile(`\s*=\s*`)

func split(text string) (terms []term) {
	for field := range strings.FieldsFuncSeq(spacedEquals.ReplaceAllString(text, "="), func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		name, value, _ := strings.Cut(field, "=")
		terms = append(terms, term{strings.ReplaceAll(strings.ToLower(name), "_", "-"), value})
	}
	return terms
}

// parse returns a spec for each kind in the text. Its error shows a fault that is right.
func parse(text string, hosts hostTable) (specs []spec, err error) {
	if len(text) > maxText {
		return nil, fmt.Errorf("a fault has at most %d bytes; a right one is %s", maxText, rules[Loss].example)
	}
	terms, example := split(text), rules[Loss].example
	for _, t := range terms {
		if r, isKind := rules[Kind(t.name)]; isKind && err == nil {
			var s spec
			s, err = parseKind(t, terms, hosts)
			specs, example = append(specs, s), r.example
		}
	}
	if specs == nil {
		err = fmt.Errorf("it names none of the kinds %s", list(rules))
	}
	if err != nil {
		return nil, fmt.Errorf("fault %q: %w; a right one is %s", text, err, example)
	}
	return specs, nil
}

func parseKind(kind term, terms []term, hosts hostTable) (spec, error) {
	s, r := spec{kind: Kind(kind.name), chance: 1}, rules[Kind(kind.name)]
	form, err := s.setValue(kind.value)
	if err != nil {
		return s, fmt.Errorf("%s %w", kind.name, err)
	}
	allowed, written := strings.Fields(commonKeys+" "+r.keys), []term{{kind.name, form}}
	for _, t := range terms {
		if _, isKind := rules[Kind(t.name)]; isKind {
			continue
		}
		switch {
		case !slices.Contains(allowed, t.name):
			return s, fmt.Errorf("%s does not take %q, only %s", s.kind, t.name, join(allowed))
		case t.value == "":
			return s, fmt.Errorf("%s needs a value after =", t.name)
		case !slices.Contains(repeatable, t.name) && slices.ContainsFunc(written, func(w term) bool { return w.name == t.name }):
			return s, fmt.Errorf("it has %s twice", t.name)
		}
		form, err = s.narrow(t, r, hosts)
		if err != nil {
			return s, fmt.Errorf("%s %w", t.name, err)
		}
		written = append(written, term{t.name, form})
	}
	slices.SortFunc(written, func(a, b term) int {
		return cmp.Or(slices.Index(keys, a.name)-slices.Index(keys, b.name), strings.Compare(a.value, b.value))
	})
	for _, t := range slices.Compact(written) {
		s.text += "," + t.String()
	}
	s.text = s.text[1:]
	return s, s.checkKeys()
}

// repeatable keys match any of their values.
var repeatable = []string{"host", "peer", "opcode"}

func (s *spec) checkKeys() error {
	switch {
	case s.allTraffic && (s.process != "" || s.qp != 0):
		return errors.New("traffic=all cuts whole addresses, so it takes neither process nor qp")
	case (s.kind == PowerOff || s.kind == Freeze) && s.hosts == nil:
		return errors.New("it needs the host that is to fail")
	case s.verb != "":
	case s.kind == Errno:
		return errors.New("it needs the verb that is to fail")
	case s.kind == Event && s.first != 0:
		return errors.New("nth counts the calls of a verb, and it names none")
	}
	return nil
}

// narrow applies a key, and returns its value's one form.
func (s *spec) narrow(t term, r rule, hosts hostTable) (form string, err error) {
	if strings.ContainsFunc(t.value, func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }) {
		return "", errors.New("has a character that cannot be printed")
	}
	form = t.value
	switch t.name {
	case "verb":
		s.verb, err = parseVerb(t.value)
		form = string(s.verb)
	case "host":
		form = strings.ToLower(form)
		s.hosts = append(s.hosts, form)
		if _, known := hosts[form]; !known {
			err = fmt.Errorf("needs one of %s", list(hosts))
		}
	case "peer":
		return s.addPeer(strings.ToLower(form), hosts)
	case "link":
		s.link = t.value
	case "process":
		s.process = t.value[strings.LastIndexByte(t.value, '/')+1:]
		form = s.process
		if form == "" {
			err = errors.New("needs a PID or a program's name")
		}
	case "qp":
		number, err := parseNumber(t.value, 24)
		if err != nil || number < 2 {
			return "", errors.New("needs a QP number, as rocectl qp shows it")
		}
		s.qp, form = wire.QPN(number), strconv.Itoa(int(number))
	case "opcode":
		var op opcodes
		op, form, err = parseOpcode(t.value, r.opcodes)
		s.opcodes |= op
	case "traffic":
		form = strings.ToLower(form)
		s.allTraffic = form == "all"
		if !s.allTraffic && form != "roce" {
			err = errors.New("needs all or roce")
		}
	case "probability":
		s.chance, form, err = parseChance(t.value)
	case "nth":
		s.first, s.last, form, err = parseRange(t.value)
	case "after":
		s.after, form, err = parseTime(t.value, maxWait)
	case "for":
		s.lasts, form, err = parseTime(t.value, maxWait)
	case "seed":
		s.seed, err = parseNumber(t.value, 64)
		form = strconv.FormatUint(s.seed, 10)
		if err != nil || s.seed == 0 {
			err = errors.New("needs a whole number from 1 on")
		}
	}
	return form, err
}

func (s *spec) addPeer(name string, hosts hostTable) (string, error) {
	if addr, err := netip.ParseAddr(name); err == nil {
		addr = addr.Unmap().WithZone("")
		s.peers = append(s.peers, addr)
		return addr.String(), nil
	}
	if len(hosts[name]) == 0 {
		return "", errors.New("needs an IP address, or the name of a lab's host")
	}
	s.peers = append(s.peers, hosts[name]...)
	return name, nil
}
