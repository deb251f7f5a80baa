package check

import (
	"cmp"
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"slices"
	"strings"

	"github.com/ianlancetaylor/demangle"
)

// module is a program or a library. Its file is read when it is first needed.
type module struct {
	path     string
	loaded   bool
	segments []elf.ProgHeader
	symbols  []elf.Symbol
	debug    *dwarf.Data        // may be nil
	frames   map[uint64][]frame // by offset, as far as they have been looked up
}

func (m *module) load() {
	m.loaded = true
	file, err := elf.Open(m.path)
	if err != nil {
		return
	}
	defer file.Close()
	for _, p := range file.Progs {
		if p.Type == elf.PT_LOAD {
			m.segments = append(m.segments, p.ProgHeader)
		}
	}
	m.symbols, _ = file.DynamicSymbols() // any of these may be missing
	if separate, err := elf.Open(debugFileOf(file)); err == nil {
		defer separate.Close()
		file = separate
	}
	symbols, _ := file.Symbols()
	m.symbols = append(m.symbols, symbols...)
	m.debug, _ = file.DWARF()
}

// debugFileOf returns where a distribution installs the debug information that it has stripped from a file.
func debugFileOf(file *elf.File) string {
	const noteHeaderBytes = 16
	section := file.Section(".note.gnu.build-id")
	if section == nil {
		return ""
	}
	note, _ := section.Data()
	if len(note) <= noteHeaderBytes {
		return ""
	}
	id := note[noteHeaderBytes:]
	return fmt.Sprintf("/usr/lib/debug/.build-id/%x/%x.debug", id[:1], id[1:])
}

// lookUp returns the function at an offset of the file, after those that are inlined there.
func (m *module) lookUp(offset uint64) []frame {
	if !m.loaded {
		m.load()
	}
	f := frame{Module: m.path, Address: offset}
	for _, s := range m.segments {
		if offset-s.Off < s.Filesz {
			f.Address = offset - s.Off + s.Vaddr
		}
	}
	for _, s := range m.symbols {
		if elf.ST_TYPE(s.Info) == elf.STT_FUNC && f.Address-s.Value < s.Size {
			f.Function = demangled(s.Name)
		}
	}
	if m.debug == nil {
		return []frame{f}
	}
	entries := m.debug.Reader()
	unit, err := entries.SeekPC(f.Address)
	if err != nil {
		return []frame{f}
	}
	lines, err := m.debug.LineReader(unit)
	if err != nil || lines == nil {
		return []frame{f}
	}
	f.File, f.Line = lineAt(lines, f.Address)

	var frames []frame
	functions, scopes := m.functionsAt(entries, f.Address)
	for _, function := range slices.Backward(functions) {
		named := f
		named.Function = cmp.Or(m.nameOf(function, scopes), f.Function)
		frames = append(frames, named)
		file, _ := function.Val(dwarf.AttrCallFile).(int64)
		line, inlined := function.Val(dwarf.AttrCallLine).(int64)
		if files := lines.Files(); inlined && uint64(file) < uint64(len(files)) && files[file] != nil {
			f.File, f.Line = files[file].Name, int(line)
		}
	}
	if len(frames) == 0 {
		return []frame{f}
	}
	return frames
}

// lineAt reads the whole table, because its sequences need not be in order.
func lineAt(lines *dwarf.LineReader, address uint64) (file string, line int) {
	var next dwarf.LineEntry
	for row := (dwarf.LineEntry{EndSequence: true}); lines.Next(&next) == nil; row = next {
		if !row.EndSequence && row.File != nil && row.Address <= address && address < next.Address {
			file, line = row.File.Name, row.Line
		}
	}
	return file, line
}

// functionsAt reads the rest of a compilation unit, and returns the functions that hold an address, outermost first.
// scopes has the namespaces and classes around each function that has any, such as "store::Endpoint::".
func (m *module) functionsAt(entries *dwarf.Reader, address uint64) (functions []*dwarf.Entry, scopes map[dwarf.Offset]string) {
	open, scopes := []string{""}, map[dwarf.Offset]string{}
	for len(open) > 0 {
		e, err := entries.Next()
		if err != nil || e == nil || e.Tag == dwarf.TagCompileUnit {
			break
		}
		scope := open[len(open)-1]
		switch name, _ := e.Val(dwarf.AttrName).(string); e.Tag {
		case 0:
			open = open[:len(open)-1]
		case dwarf.TagNamespace, dwarf.TagClassType, dwarf.TagStructType, dwarf.TagUnionType:
			if name != "" {
				scope += name + "::"
			}
		case dwarf.TagSubprogram, dwarf.TagInlinedSubroutine:
			if scope != "" {
				scopes[e.Offset] = scope
			}
			ranges, _ := m.debug.Ranges(e)
			if slices.ContainsFunc(ranges, func(r [2]uint64) bool { return r[0] <= address && address < r[1] }) {
				functions = append(functions, e)
			}
		}
		if e.Children {
			open = append(open, scope)
		}
	}
	return functions, scopes
}

// demangled leaves out the parameters, as the name of a C function does.
func demangled(symbol string) string {
	unversioned, _, _ := strings.Cut(symbol, "@")
	return demangle.Filter(unversioned, demangle.NoParams)
}

// nameOf follows an inlined function to its definition, and that to its declaration.
func (m *module) nameOf(e *dwarf.Entry, scopes map[dwarf.Offset]string) string {
	const links = 4
	for range links {
		if symbol, ok := e.Val(dwarf.AttrLinkageName).(string); ok && demangled(symbol) != symbol {
			return demangled(symbol)
		}
		if name, ok := e.Val(dwarf.AttrName).(string); ok {
			return scopes[e.Offset] + name
		}
		origin, ok := cmp.Or(e.Val(dwarf.AttrAbstractOrigin), e.Val(dwarf.AttrSpecification)).(dwarf.Offset)
		if !ok {
			break
		}
		entries := m.debug.Reader()
		entries.Seek(origin)
		e, _ = entries.Next()
		if e == nil {
			break
		}
	}
	return ""
}
