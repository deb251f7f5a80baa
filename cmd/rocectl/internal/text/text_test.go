package text

import (
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

func TestEscape(t *testing.T) {
	for _, c := range []struct{ in, cell, message string }{
		{`größe "a" b`, `größe "a" b`, `größe "a" b`},
		{"\x1b]0;x\a", `\x1b]0;x\a`, `\x1b]0;x\a`},
		{"a\n\tb\r", `a\n\tb\r`, "a\n\tb\\r"},
		{"\xff\u009b\u202e", `\xff\u009b\u202e`, `\xff\u009b\u202e`},
		{`"a\n\"b"`, `"a\\n\\"b"`, `"a\n\"b"`},
	} {
		if cell, message := Escape(c.in), EscapeLines(c.in); cell != c.cell || message != c.message {
			t.Errorf("%q gives %q and %q, want %q and %q", c.in, cell, message, c.cell, c.message)
		}
	}
}

func FuzzEscape(f *testing.F) {
	f.Add("\x1b[2J\x00\xc2\\\"")
	f.Fuzz(func(t *testing.T, s string) {
		out := Escape(s)
		if !utf8.ValidString(out) || strings.ContainsFunc(out, func(r rune) bool { return !unicode.IsGraphic(r) }) {
			t.Errorf("%q gives %q", s, out)
		}
	})
}

func TestBytes(t *testing.T) {
	for n, want := range map[uint64]string{0: "0B", 1023: "1023B", 1024: "1.0KiB", 3 << 29: "1.5GiB", 1<<64 - 1: "16.0EiB"} {
		if got := Bytes(n); got != want {
			t.Errorf("Bytes(%d) = %s, want %s", n, got, want)
		}
	}
}
