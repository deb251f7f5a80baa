package check

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

func TestCXXNamesAndSuppressions(t *testing.T) {
	h, binary := hostWithRoced(t), filepath.Join(testnet.Dir(t), "names")
	construct, write := `made in store::Endpoint::construct \(`, `made in store::Pool<int>::write \(`
	for _, compiler := range []string{"g++ -g0", "clang++ -g -O1", "g++ -g -O2"} {
		h.Run(compiler, "-w -o", binary, testnet.Path(t, sources+"names.cc"), "-libverbs")
		r := check(t, h, "--", binary)
		r.expect(t, 0, construct, write)
		if !strings.Contains(compiler, "-g0") {
			r.expect(t, 0, `made in store::.*Hidden::inlined \(.*\n +called from main `)
		}
	}
	for suppression, left := range map[string]int{
		"function=store::Endpoint::construct": 2, "function=store::*": 0, "leak:function=*::write": 2, "rnr:function=main": 3,
		"library=names": 0, "library=libibverbs": 0, "library=libib": 3,
	} {
		if r := check(t, h, "--check-suppress", testnet.Quote(suppression), "--", binary); len(r.findings) != left {
			t.Errorf("%s leaves %d findings, want %d:\n%s", suppression, len(r.findings), left, r.output)
		}
	}
	for _, bad := range []string{"file=a.c", "function=", "function=[", "leek:library=x"} {
		var r result
		r.output, r.status = h.Start("rocectl run --check-suppress", testnet.Quote(bad), "-- true").Result()
		r.expect(t, 2, `--check-suppress: .*(is none of|no kind)`)
	}
}

func TestSummaryAndJUnit(t *testing.T) {
	dir := openDir(t)
	program, file := filepath.Join(dir, "<a&\x1b\">"), filepath.Join(dir, "findings.xml")
	testnet.Check(t, os.Symlink(buildPrograms(t), program))
	run := testnet.Quote(program)
	r := inLab(t, "--hosts 2 --check-suppress function=prepare,function=use_type --check-junit "+file, run+" repeats; rocectl lab exec h2 -- "+run+" repeats")
	r.expect(t, errorStatus, `1 error and 1 warning\n +error \[post-refused\] in repeats \S+, 200 times, by <a&\\x1b"> on h1, h2\n +warning \[leak\] in main \S+, 2 times, .*\n$`)

	var got struct {
		Suite struct {
			Tests    int `xml:"tests,attr"`
			Failures int `xml:"failures,attr"`
			Cases    []struct {
				Class   string `xml:"classname,attr"`
				Failure string `xml:"failure"`
				Output  string `xml:"system-out"`
			} `xml:"testcase"`
		} `xml:"testsuite"`
	}
	text, err := os.ReadFile(file)
	testnet.Check(t, err)
	testnet.Check(t, xml.Unmarshal(text, &got))
	if s := got.Suite; s.Tests != 2 || s.Failures != 1 || s.Cases[0].Class != `<a&\x1b">` ||
		!strings.Contains(s.Cases[0].Failure, "sends only in RTS") || !strings.Contains(s.Cases[1].Output, "still alive") || s.Cases[1].Failure != "" {
		t.Errorf("the file has:\n%s", text)
	}
}

func TestLibrariesProbeInSilence(t *testing.T) {
	inLab(t, "--check", "fi_info -p verbs >/dev/null && ucx_info -d >/dev/null").expect(t, 0, `^$`)
}
