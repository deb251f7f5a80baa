// Package faults has unmodified programs meet each kind of fault, in a lab that an ordinary user starts.
package faults

import (
	"encoding/json"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/roced/roced/internal/fault"
	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

// prelude has `both COMMAND`, which runs a server on h2 and its client on h1, and `counter HOST NAME`.
const prelude = `
listening() { rocectl lab exec h2 -- ss -ltnH | grep -q :18515; }
both() {
	rocectl lab exec h2 -- "$@" &
	until listening; do sleep 0.01; done
	"$@" h2 && wait $!
}
counter() { echo "$2 $(rocectl lab exec $1 -- rocectl stat --json | grep -o "\"$2\":[0-9]*" | cut -d: -f2)"; }
`

const pingpong = "both ibv_rc_pingpong -g 1 -e "

// inLab runs a script in a lab of two hosts, and returns all that it printed.
func inLab(t *testing.T, user, flags, script string) string {
	t.Helper()
	testnet.Product(t)
	output, _ := testnet.NewHost(t).Start(user, "rocectl lab --hosts 2", flags, "-- sh -c", testnet.Quote(prelude+script)).Result()
	return output
}

func number(t *testing.T, output, pattern string) float64 {
	t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(output)
	if match == nil {
		t.Fatalf("no match for %q in:\n%s", pattern, output)
	}
	n, err := strconv.ParseFloat(match[1], 64)
	testnet.Check(t, err)
	return n
}

func arrivals(t *testing.T, flags string) (numbers []int, output string) {
	t.Helper()
	testnet.BuildC(t, "tests/faults/testdata/numbers.c", "-libverbs")
	output = inLab(t, testnet.AsNobody, flags, "both numbers; counter h2 icrc_errors")
	match := regexp.MustCompile(`arrived:(.*)`).FindStringSubmatch(output)
	if match == nil {
		t.Fatal(output)
	}
	for field := range strings.FieldsSeq(match[1]) {
		n, err := strconv.Atoi(field)
		testnet.Check(t, err)
		numbers = append(numbers, n)
	}
	return numbers, output
}

func TestOneSeedDropsTheSamePackets(t *testing.T) {
	first, output := arrivals(t, "--fault loss=30%")
	seed := regexp.MustCompile(`--seed (\d+)`).FindStringSubmatch(output)
	if seed == nil || len(first) < 40 || len(first) > 95 {
		t.Fatalf("%d numbers arrived:\n%s", len(first), output)
	}
	if again, _ := arrivals(t, "--fault loss=30% --seed "+seed[1]); !slices.Equal(first, again) {
		t.Errorf("seed %s let through\n%v, and then\n%v", seed[1], first, again)
	}
	if other, _ := arrivals(t, "--fault loss=30% --seed 7"); slices.Equal(first, other) {
		t.Error("another seed dropped the same packets")
	}
}

func TestFaultsOfOnePacket(t *testing.T) {
	var all []int
	for n := range 100 {
		all = append(all, n)
	}
	without := slices.Delete(slices.Clone(all), 9, 10)
	for kind, want := range map[string][]int{
		"loss": without, "corrupt": without, "duplicate": slices.Insert(slices.Clone(all), 9, 9), "reorder": append(slices.Clone(without), 9),
	} {
		t.Run(kind, func(t *testing.T) {
			got, output := arrivals(t, "--fault "+kind+"=100%,nth=10")
			if at := slices.Index(got, 9); kind == "reorder" && at > 9 { // how many overtake it is a matter of time
				got = append(slices.Delete(got, at, at+1), 9)
			}
			if !slices.Equal(got, want) || (number(t, output, `icrc_errors (\d+)`) == 1) != (kind == "corrupt") {
				t.Error(output)
			}
		})
	}
}

// On real interfaces root's lab has XDP, and an ordinary user's sockets. Both send trains.
func TestFaultsHitSinglePacketsOfTrains(t *testing.T) {
	for _, user := range []string{"", testnet.AsNobody} {
		output := inLab(t, user, "--xdp-mode auto --mtu 1500 --fault loss=100%,host=h1,opcode=send,nth=10 --fault corrupt=100%,host=h2,opcode=send,nth=2",
			pingpong+"-s 65536 -n 5 -c && echo passed; counter h1 fault_drops; counter h1 icrc_errors; counter h1 sent_pkts; counter h1 sent_frames")
		count := func(name string) float64 { return number(t, output, name+` (\d+)\n`) }
		if !strings.Contains(output, "passed") || count("fault_drops") != 1 || count("icrc_errors") != 1 || count("sent_frames") > count("sent_pkts")/2 {
			t.Error(output)
		}
	}
}

func TestFaultsOfTime(t *testing.T) {
	for flags, least := range map[string]float64{"--fault delay=5ms": 10_000, "--fault jitter=20ms --seed 1": 10_000} {
		if took := number(t, inLab(t, testnet.AsNobody, flags, pingpong+"-s 64 -n 10"), `([\d.]+) usec/iter`); took < least {
			t.Errorf("%s: a round trip takes %v µs", flags, took)
		}
	}
	output := inLab(t, testnet.AsNobody, "--fault rate=50mbit", pingpong+"-s 500000 -n 2; counter h1 rp_cnp_handled")
	if number(t, output, `([\d.]+) Mbit/sec`) > 50 || number(t, output, `rp_cnp_handled (\d+)`) == 0 {
		t.Error(output)
	}
}

func TestProgramsSeeFaults(t *testing.T) {
	const rping = "rping -c -C 1 -a 192.0.2.2"
	for text, c := range map[string]struct{ script, want string }{
		"partition,host=h2": {pingpong, "transport retry counter exceeded"},
		"port-down,host=h1": {"ibv_devinfo", "PORT_DOWN"},
		"errno=ENOSPC,verb=ibv_create_qp,process=rping,host=h1": {rping, "No space left on device"},
		"errno=EPERM,verb=rdma_resolve_route":                   {rping, "Operation not permitted"},
		"errno=ENOMEM,verb=ibv_post_send,host=h1,nth=5":         {pingpong, "Couldn't post send"},
		"status=REM_ACCESS_ERR,host=h1,nth=3":                   {pingpong, `Failed status remote access error \(10\)`},
		"status=LOC_LEN_ERR,host=h2,opcode=recv,nth=3":          {pingpong, `Failed status (local length|remote invalid request) error`},
		"rnr,host=h2,nth=1-3":                                   {pingpong + "-n 5; counter h1 rcvd_rnr_err", `(?s)5 iters.*rcvd_rnr_err 3\n`},
		"cm-reject=8":                                           {rping, "RDMA_CM_EVENT_REJECTED, error 8"},
		"cm-timeout,peer=h2":                                    {rping, "RDMA_CM_EVENT_UNREACHABLE, error -110"},
		"event=QP_FATAL,verb=ibv_post_send,host=h1,nth=3":       {pingpong, "Failed status Work Request Flushed"},
	} {
		t.Run(text, func(t *testing.T) {
			output := inLab(t, testnet.AsNobody, "--fault "+text, c.script+"\nrocectl fault --json")
			if !regexp.MustCompile(c.want).MatchString(output) || hits(t, output) == 0 {
				t.Errorf("no match for %q, or no hit:\n%s", c.want, output)
			}
		})
	}
}

// hits adds up the last list of faults in the output.
func hits(t *testing.T, output string) (sum uint64) {
	t.Helper()
	var reports []fault.Report
	if err := json.NewDecoder(strings.NewReader(output[max(strings.LastIndex(output, `[{"fault"`), 0):])).Decode(&reports); err != nil {
		t.Fatalf("%v in:\n%s", err, output)
	}
	for _, r := range reports {
		sum += r.Hits
	}
	return sum
}

func TestFaultsAtRunTime(t *testing.T) {
	output := inLab(t, testnet.AsNobody, "", `
		out=$(mktemp); trap 'rm $out' EXIT
		seen() { until grep -q $1 $out; do sleep 0.01; done; echo seen $1; }
		ibv_asyncwatch >$out &
		seen FD
		rocectl fault add event=GID_CHANGE,process=ibv_asyncwatch; seen IBV_EVENT_GID_CHANGE
		rocectl fault add port-down,host=h1 loss=100%,peer=h1; seen IBV_EVENT_PORT_ERR
		rocectl link | grep -o port-down,host=h1 | sed 's/^/link: /'
		rocectl doctor | grep -o port-down,host=h1 | sed 's/^/doctor: /'
		rocectl fault clear port-down; seen IBV_EVENT_PORT_ACTIVE
		rocectl fault clear port-down; echo status $?
		rocectl fault add loss=1; echo status $?
		rocectl fault clear && `+pingpong+`-n 5`)
	want := `(?s)seen IBV_EVENT_GID_CHANGE.*loss=100%,peer=h1 +h2 +active.*seen IBV_EVENT_PORT_ERR.*link: port-down.*doctor: port-down.*` +
		`seen IBV_EVENT_PORT_ACTIVE.*no such fault.*status 1.*a right one is loss=1%.*status 2.*5 iters`
	if !regexp.MustCompile(want).MatchString(output) {
		t.Error(output)
	}
}

func TestOnlyAdminsChangeFaults(t *testing.T) {
	host, _ := testnet.Pair(t, testnet.Link{})
	host.Roced("--group nogroup")
	host.Run("rocectl fault add delay=1ms")
	for _, change := range []string{"add loss=1%", "clear"} {
		if output, status := host.Start(testnet.AsNobody, "rocectl fault", change).Result(); status != 1 || !strings.Contains(output, "admin-group") {
			t.Errorf("%s: status %d: %s", change, status, output)
		}
	}
	if output := host.Run(testnet.AsNobody, "rocectl fault"); !strings.Contains(output, "delay=1ms") || strings.Contains(output, "loss") {
		t.Error(output)
	}
}
