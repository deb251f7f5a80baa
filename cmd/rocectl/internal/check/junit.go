package check

import (
	"encoding/xml"
	"fmt"
	"io"

	"github.com/roced/roced/cmd/rocectl/internal/text"
)

type junitSuite struct {
	XMLName  xml.Name    `xml:"testsuite"`
	Name     string      `xml:"name,attr"`
	Tests    int         `xml:"tests,attr"`
	Failures int         `xml:"failures,attr"`
	Errors   int         `xml:"errors,attr"`
	Cases    []junitCase `xml:"testcase"`
}

type junitCase struct {
	Name    string        `xml:"name,attr"`
	Class   string        `xml:"classname,attr"`
	File    string        `xml:"file,attr,omitempty"`
	Line    int           `xml:"line,attr,omitempty"`
	Failure *junitFailure `xml:"failure"`
	Output  string        `xml:"system-out,omitempty"`
}

type junitFailure struct {
	Type    string `xml:"type,attr"`
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

// writeJUnit makes each error a failed test, and each warning a passed one with output. CI systems refuse a file with no test.
func writeJUnit(w io.Writer, findings []*finding) error {
	suite, named := junitSuite{Name: "roced check"}, map[string]int{}
	for _, f := range findings {
		c := junitCase{Name: text.Escape(fmt.Sprintf("%s: %s%s", f.Severity, f.Kind, f.where())), Class: text.Escape(f.Program)}
		named[c.Name]++
		if n := named[c.Name]; n > 1 {
			c.Name += fmt.Sprintf(" (%d)", n)
		}
		if len(f.Places) > 0 {
			c.File, c.Line = f.Places[0].Stack[0].File, f.Places[0].Stack[0].Line
		}
		if f.Severity == severityError {
			c.Failure = &junitFailure{string(f.Kind), text.Escape(f.Message), f.String()}
			suite.Failures++
		} else {
			c.Output = f.String()
		}
		suite.Cases = append(suite.Cases, c)
	}
	if len(findings) == 0 {
		suite.Cases = []junitCase{{Name: "no findings", Class: suite.Name}}
	}
	suite.Tests = len(suite.Cases)
	document, err := xml.MarshalIndent(struct {
		XMLName xml.Name `xml:"testsuites"`
		Suite   junitSuite
	}{Suite: suite}, "", "  ")
	if err == nil {
		_, err = fmt.Fprintf(w, "%s%s\n", xml.Header, document)
	}
	return err
}
