// Package text formats what rocectl prints for people.
package text

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// Escape makes s safe for a terminal. Control characters, direction marks and
// bytes that are not UTF-8 come out as Go would write them in a string.
func Escape(s string) string {
	quoted := strconv.QuoteToGraphic(s)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

// EscapeLines is Escape for a message, which keeps its line breaks, its tabs
// and the backslashes of anything that it already quotes.
func EscapeLines(s string) string {
	return keepLayout.Replace(Escape(s))
}

var keepLayout = strings.NewReplacer(`\\`, `\`, `\n`, "\n", `\t`, "\t")

// Table lines up rows in columns. It escapes all that it is given.
type Table struct {
	ShowHosts bool // see HostRow

	w   *tabwriter.Writer
	err error // the first
}

// NewTable starts a table on w.
func NewTable(w io.Writer) *Table { return &Table{w: tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

// Row adds a row. An empty cell shows as "-", so that awk can count columns.
func (t *Table) Row(cells ...any) {
	row := make([]string, len(cells))
	for i, cell := range cells {
		row[i] = cmp.Or(Escape(fmt.Sprint(cell)), "-")
	}
	t.add(strings.Join(row, "\t"))
}

// HostRow adds a row whose first cell is left out unless ShowHosts is set.
func (t *Table) HostRow(host string, cells ...any) {
	if t.ShowHosts {
		cells = append([]any{host}, cells...)
	}
	t.Row(cells...)
}

// Line adds a line of text. The rows after it have columns of their own.
func (t *Table) Line(format string, args ...any) { t.add(Escape(fmt.Sprintf(format, args...))) }

func (t *Table) add(line string) {
	_, err := fmt.Fprintln(t.w, line)
	t.err = cmp.Or(t.err, err)
}

// Pairs adds a row for each name and the value after it.
func (t *Table) Pairs(namesAndValues ...any) {
	for pair := range slices.Chunk(namesAndValues, 2) {
		t.Row(pair...)
	}
}

// Flush writes the table out.
func (t *Table) Flush() error { return cmp.Or(t.err, t.w.Flush()) }

// Bytes gives a size in binary units, such as "1.5MiB".
func Bytes(n uint64) string {
	if n < 1024 {
		return fmt.Sprintf("%dB", n)
	}
	value, prefixes := float64(n)/1024, "KMGTPE"
	for value >= 1024 {
		value, prefixes = value/1024, prefixes[1:]
	}
	return fmt.Sprintf("%.1f%ciB", value, prefixes[0])
}

// Count gives a number with its noun, such as "2 QPs".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Few lists some names in order and once each, and counts the rest.
func Few(names []string) string {
	const most = 4
	names = slices.Compact(slices.SortedFunc(slices.Values(names), CompareNames))
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most-1], ", "), len(names)-most+1)
	}
	return strings.Join(names, ", ")
}

// CompareNames puts h2 before h10.
func CompareNames(a, b string) int { return cmp.Or(len(a)-len(b), strings.Compare(a, b)) }
