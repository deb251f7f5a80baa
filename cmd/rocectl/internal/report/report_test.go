package report

import (
	"bytes"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/roced/roced/cmd/rocectl/internal/text"
	"github.com/roced/roced/cmd/rocectl/internal/timeline"
)

// This file was written by the first release that had traces. Every later one must read it, so never make it anew.
func version1(t *testing.T) string {
	text, err := os.ReadFile("testdata/version1.json")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func printTo(r *Report, w io.Writer) error {
	table := text.NewTable(w)
	Table(table, r)
	return table.Flush()
}

func TestVersion1StillOpens(t *testing.T) {
	const byteOrderMark = "\ufeff"
	for _, content := range []string{version1(t), byteOrderMark + strings.ReplaceAll(version1(t), "\n", "\r\n")} {
		f, err := timeline.Read(strings.NewReader(content))
		if err != nil {
			t.Fatal(err)
		}
		var printed bytes.Buffer
		r := Of(f)
		if err := printTo(r, &printed); err != nil || r.WritePage(io.Discard) != nil {
			t.Fatal("cannot write the report")
		}
		for _, want := range []string{`^1 program on 1 host`, `\nSEND +3 +1 +150B +\d`, `\nREAD +1 +0 +4.9KiB +\d`, `\nh1 +h1 +8.0KiB +5\n`, `fault delay=1ms struck \d+ times`} {
			if !regexp.MustCompile(want).Match(printed.Bytes()) {
				t.Errorf("no match for %q in:\n%s", want, &printed)
			}
		}
	}
}

func TestBadFilesAreExplained(t *testing.T) {
	good := version1(t)
	with := func(old, next string) string { return strings.Replace(good, old, next, 1) }
	for text, want := range map[string]string{
		"":                                     "is empty",
		"\xd4\xc3\xb2\xa1 a capture":           "no trace of roced's",
		"\x1f\x8b\x08":                         "compressed",
		`{"traceEvents":[]}`:                   "no trace of roced's",
		`[{"ph":"X"}]`:                         "no trace of roced's",
		with(`"version":1`, `"version":2`):     "has version 2",
		with(`"ph":"X"`, `"ph" "X"`):           "damaged at byte",
		with(`"count":1`, `"count":"1"`):       "count",
		with(`"size_bits":`, `"size_bits":9`):  "damaged",
		with(`"interval_us":`, `"intervals":`): "interval_us",
	} {
		if _, err := timeline.Read(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	for end := 1; end < len(good)-1; end += 37 {
		if _, err := timeline.Read(strings.NewReader(good[:end])); err == nil || !strings.Contains(err.Error(), "cut off") {
			t.Fatalf("cut after %d bytes: %v", end, err)
		}
	}
}

func TestTraceWithNoRequests(t *testing.T) {
	f := &timeline.File{Summary: timeline.Summary{Hosts: []timeline.Host{{Name: "<b>"}}, Interval: 1}}
	var page bytes.Buffer
	if err := Of(f).WritePage(&page); err != nil || !strings.Contains(page.String(), "0 programs on 1 host") {
		t.Errorf("%v:\n%s", err, &page)
	}
}
