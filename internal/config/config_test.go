package config

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/pflag"
	"golang.org/x/text/encoding/unicode"

	"github.com/roced/roced/internal/settings"
)

// load reads a file of that name and content, with the given flags.
func load(t *testing.T, name, content string, args ...string) (*Settings, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
	flags := pflag.NewFlagSet("roced", pflag.ContinueOnError)
	AddFlags(flags)
	if err := flags.Parse(append(args, "--config", path)); err != nil {
		t.Fatal(err)
	}
	s, err := Load(flags)
	if err == nil {
		s.Node.File = ""
	}
	return s, err
}

const cleanYAML = `interface: [eth0, eth0.100]
dscp: 26
ecn: false
cpus: [2, 3, 4]
max-qps: 2000000
max-ring-memory: 8589934592
links:
  - interface: Eth1
    xdp-mode: "off"
`

func cleanConfig() settings.Node {
	c := settings.DefaultNode()
	c.Limits.QPs, c.Limits.RingBytes = 2000000, 8<<30
	for _, name := range []string{"eth0", "eth0.100", "Eth1"} {
		l := settings.DefaultLink(name)
		l.DSCP, l.ECN, l.CPUs = 26, false, []int{2, 3, 4}
		c.Links = append(c.Links, l)
	}
	c.Links[2].XDPMode = "off"
	c.NewLink = c.Links[0]
	c.NewLink.Interface = ""
	return c
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	files := map[string]string{
		"clean.yaml": cleanYAML,
		"typed.YML": `---
# a comment
Interface: eth0, eth0.100 eth0
DSCP: "026"
ECN: No
CPUs: 2-4
MAX_QPS: ' 2000000 '
max ring memory: 8 GB
group:
Links:
  - Interface: Eth1
    XDP-Mode: OFF
`,
		"clean.toml": `interface = ["eth0", "eth0.100"]
dscp = 0x1a
ecn = false
cpus = "2,3-4"
max_qps = 2_000_000
max-ring-memory = "8GiB"
[[links]]
interface = "Eth1"
xdp-mode = "off"
`,
		"clean.json": `{"interface": ["eth0", "eth0.100"], "dscp": 26, "ecn": "false", "cpus": [2, "3-4"], "max-qps": 2e6,
"max-ring-memory": 8589934592, "links": [{"interface": "Eth1", "xdp-mode": false}]}
`,
	}
	for name, text := range files {
		utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		for form, content := range map[string]string{
			"plain": text, "CRLF": strings.ReplaceAll(text, "\n", "\r\n"), "BOM": "\ufeff" + text, "UTF-16": utf16,
			"no final newline": strings.TrimSpace(text),
		} {
			s, err := load(t, name, content)
			if err != nil {
				t.Errorf("%s, %s: %v", name, form, err)
			} else if diff := cmp.Diff(cleanConfig(), s.Node); diff != "" {
				t.Errorf("%s, %s (-want +got):\n%s", name, form, diff)
			}
		}
	}
}

func TestErrorsNameTheSourceTheKeyAndWhatIsAllowed(t *testing.T) {
	for _, c := range []struct{ name, content, want string }{
		{"a.yaml", "xdp-mod: off", `a.yaml: unknown key "xdp-mod"; the keys are admin-group, .*xdp-mode`},
		{"a.yaml", "xdp-mod:", `unknown key "xdp-mod"`},
		{"a.yaml", "xdp-mode: fast", `a.yaml: xdp-mode: bad value "fast": use one of auto, native, generic, off`},
		{"a.yaml", "xdp-mode: [off]", `xdp-mode: takes one value`},
		{"a.yaml", "dscp: 64", `dscp: bad value "64": use a whole number from 0 to 63`},
		{"a.yaml", "workers: 1.5", `workers: bad value "1.5"`},
		{"a.yaml", "max-qps: 1,000", `max-qps: bad value "1,000"`},
		{"a.yaml", "max-message: 3GiB", `from 4KiB to 2GiB`},
		{"a.yaml", "max-ring-memory: 99999999999999999T", `to 64TiB`},
		{"a.yaml", "cpus: 7-4", `cpus: .* such as 2,4-7`},
		{"a.yaml", "ecn: maybe", `ecn: .* true or false`},
		{"a.yaml", "offload-drivers: [mlx6]", `offload-drivers: .*hns.*mlx5`},
		{"a.yaml", "metrics-listen: 9791", `metrics-listen: .*HOST:PORT`},
		{"a.yaml", "group: no-such-group", `group: .*unknown group`},
		{"a.yaml", "run-dir: /" + strings.Repeat("x", 100), `run-dir: .*96 bytes`},
		{"a.yaml", `interface: "eth0\e[2J"`, `interface: bad value "eth0\\x1b\[2J"`},
		{"a.yaml", "interface: {eth0: {dscp: 1}}", `interface: .* go under "links"`},
		{"a.yaml", "dscp: 1\nDSCP: 2", `"DSCP" and "dscp" are the same key`},
		{"a.yaml", "dscp: 1\ndscp: 2", `(?s)a.yaml: .*line 2.*already defined`},
		{"a.yaml", "links:\n\t- interface: eth0", `a.yaml: .*line 2 is indented with a tab`},
		{"a.yaml", "ecn: on\ndscp:\u00a01", `line 2 has a no-break space`},
		{"a.yaml", "dscp: 026", `line 1: .*026 as octal`},
		{"a.yaml", "dscp: 1\n---\necn: off", `line 2: a second document`},
		{"a.json", "{\"dscp\": 1,\n\"dscp\": 2}", `line 2: the key "dscp" is given twice`},
		{"a.yaml", "links: {eth0: {dscp: 1}}", `links: must be a list`},
		{"a.yaml", "links: [eth0]", `links, entry 1: needs the key "interface"`},
		{"a.yaml", "links: [{interface: a}, {interface: a}]", `entry 2: a has an earlier entry`},
		{"a.yaml", "links: [{interface: a, pprof: true}]", `entry 1: unknown key "pprof"`},
		{"a.json", "{\n\"dscp\": 1,\n}", `a.json: json: line 3`},
		{"a.toml", "dscp = 1\ninterface = eth0", `a.toml: line 2`},
		{"a.conf", "dscp: 1", `a.conf: the name must end in .yaml`},
		{"a.yaml", strings.Repeat("#", maxFileBytes+1), `at most 1MiB`},
	} {
		// A flag that overrides a key does not excuse the file.
		if _, err := load(t, c.name, c.content, "--dscp=1"); err == nil || !regexp.MustCompile(c.want).MatchString(err.Error()) {
			t.Errorf("%.40q: got %v, want %s", c.content, err, c.want)
		}
	}
	if _, err := load(t, "a.yaml", "", "--workers=x"); err == nil || !strings.HasPrefix(err.Error(), "--workers: ") {
		t.Errorf("a flag: got %v", err)
	}
	t.Setenv("ROCED_XDP_MODE", "x")
	if _, err := load(t, "a.yaml", ""); err == nil || !strings.HasPrefix(err.Error(), "ROCED_XDP_MODE: ") {
		t.Errorf("a variable: got %v", err)
	}
}

func TestFlagBeatsVariableBeatsFile(t *testing.T) {
	t.Setenv("ROCED_DSCP", "2")
	t.Setenv("ROCED_MAX_QPS", "5")
	t.Setenv("ROCED_INTERFACE", "eth9")
	s, err := load(t, "a.yaml", cleanYAML, "--dscp", "3", "--interface", "Eth1", "--interface=eth5,eth6", "--ecn")
	if err != nil {
		t.Fatal(err)
	}
	var names []string
	for _, l := range s.Node.Links {
		names = append(names, l.Interface+" "+l.XDPMode)
	}
	l := s.Node.Links[0]
	if got := strings.Join(names, ", "); got != "Eth1 off, eth5 auto, eth6 auto" || l.DSCP != 3 || !l.ECN || s.Node.Limits.QPs != 5 || s.Node.Limits.RingBytes != 8<<30 {
		t.Errorf("got %+v", s.Node)
	}
	s, err = load(t, "a.yaml", cleanYAML)
	if err != nil || len(s.Node.Links) != 1 || s.Node.Links[0].Interface != "eth9" {
		t.Errorf("a variable's interfaces must replace the file's: got %+v, %v", s, err)
	}
}

func TestSampleAndManualMatchTheSettings(t *testing.T) {
	sample, err := os.ReadFile("../../deploy/roced.yaml")
	if err != nil {
		t.Fatal(err)
	}
	uncommented := regexp.MustCompile(`(?m)^#([a-z]|  )`).ReplaceAllString(string(sample), "$1")
	if s, err := load(t, "a.yaml", strings.Replace(uncommented, "group: adm", "group: root", 1)); err != nil || len(s.Node.Links) != 2 {
		t.Errorf("the sample's examples: got %+v, %v", s, err)
	}
	manual, err := os.ReadFile("../../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, s := range defaults().settings() {
		row := "| `" + s.key + "` | `" + s.show() + "` |"
		row = strings.Replace(row, "``", "none", 1)
		if !strings.Contains(string(manual), row) {
			t.Errorf("docs/configuration.md lacks the row %s", row)
		}
	}
}

// Whatever loads is printed as a file that loads to the same.
func FuzzLoad(f *testing.F) {
	f.Add(cleanYAML, uint8(0))
	f.Add("interface: '010'\nrun-dir: '1e3'\noffload-drivers: []", uint8(0))
	f.Add("cpus = \"0-3\"\n[[links]]\ninterface = \"true\"", uint8(1))
	f.Add(`{"max-message": "64k", "links": null}`, uint8(2))
	f.Add(`null`, uint8(2))
	f.Fuzz(func(t *testing.T, content string, format uint8) {
		first, err := load(t, []string{"a.yaml", "a.toml", "a.json"}[format%3], content)
		if err != nil {
			return
		}
		var printed strings.Builder
		if err := first.Print(&printed); err != nil {
			t.Fatal(err)
		}
		second, err := load(t, "b.yaml", printed.String())
		if err != nil {
			t.Fatalf("%v in:\n%s", err, &printed)
		}
		if diff := cmp.Diff(first.Node, second.Node); diff != "" {
			t.Error(diff)
		}
	})
}

func TestSwitchesTakeEverySpellingAsFlags(t *testing.T) {
	for value, want := range map[string]string{"yes": "true", "on": "true", "off": "false", "banana": "use true or false"} {
		flags := new(pflag.FlagSet)
		AddFlags(flags)
		if err := flags.Parse([]string{"--interface=eth0", "--pprof=" + value}); err != nil {
			t.Fatal(err)
		}
		s, err := Load(flags)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprint(s.Node.Pprof)
		}
		if !strings.HasSuffix(got, want) {
			t.Errorf("--pprof=%s: got %s, want %s", value, got, want)
		}
	}
}

// The file has every key of the first release, none of them at its default.
func TestTheFirstReleasesFileKeepsItsMeaning(t *testing.T) {
	file, err := os.ReadFile("testdata/version1.yaml")
	if err != nil {
		t.Fatal(err)
	}
	s, err := load(t, "a.yaml", string(file))
	if err != nil {
		t.Fatal(err)
	}
	var printed strings.Builder
	if err := s.Print(&printed); err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(file) + "    zero-copy: \"auto\"\n") {
		if !strings.Contains(printed.String(), line) {
			t.Errorf("the settings in effect lack %q", line)
		}
	}
}
