// Package style holds the rules of form that the linters lack. It has only tests.
package style

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"
)

const root = "../../"

func TestSourceFollowsTheRules(t *testing.T) {
	checked := 0
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		name := strings.TrimPrefix(path, root)
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (strings.HasPrefix(name, ".") || name == "build"):
			return fs.SkipDir
		case entry.IsDir() || filepath.Ext(name) != ".go":
			return nil
		}
		checked++
		for _, fault := range faults(t, path, nil) {
			t.Error(strings.TrimPrefix(fault, root))
		}
		return nil
	})
	if err != nil || checked == 0 {
		t.Fatalf("checked %d files: %v", checked, err)
	}
}

func TestRulesCatchFaults(t *testing.T) {
	for source, want := range map[string]int{
		`func f() { if x := 1; x > 0 {} }`:                      0,
		`func f() { if x = 1; x > 0 {} else if x++; x > 0 {} }`: 2,
		`func f() { switch x += 1; x {} }`:                      1,
		`func f() { switch x = y; x.(type) {} }`:                1,
		`import "unsafe"`:                                       1,
	} {
		if got := faults(t, "a.go", "package p\n"+source); len(got) != want {
			t.Errorf("%s: got %q, want %d faults", source, got, want)
		}
	}
}

// faults checks one file, which it reads unless its source is given.
func faults(t *testing.T, path string, source any) (found []string) {
	positions := token.NewFileSet()
	file, err := parser.ParseFile(positions, path, source, parser.ParseComments|parser.SkipObjectResolution)
	if err != nil {
		t.Fatal(err)
	}
	if ast.IsGenerated(file) {
		return nil
	}
	report := func(n ast.Node, text string) { found = append(found, positions.Position(n.Pos()).String()+": "+text) }
	mayBeUnsafe := strings.HasSuffix(path, "unsafe.go") || strings.HasSuffix(path, "_test.go")
	ast.Inspect(file, func(n ast.Node) bool {
		var header ast.Stmt
		switch n := n.(type) {
		case *ast.IfStmt:
			header = n.Init
		case *ast.SwitchStmt:
			header = n.Init
		case *ast.TypeSwitchStmt:
			header = n.Init
		case *ast.ImportSpec:
			if n.Path.Value == `"unsafe"` && !mayBeUnsafe {
				report(n, "only a file whose name ends in unsafe.go may import unsafe")
			}
		}
		if assignment, ok := header.(*ast.AssignStmt); header != nil && (!ok || assignment.Tok != token.DEFINE) {
			report(header, "an if or switch header may only declare; give this statement its own line")
		}
		return true
	})
	return found
}
