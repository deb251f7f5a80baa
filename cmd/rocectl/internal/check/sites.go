package check

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

const maxFrames = 6

// site is a stack of calls in a program. It is looked up only if a finding names it.
type site struct {
	calls  []call
	frames []frame
	key    string // the same in every process
}

type call struct {
	module *module
	offset uint64 // in the file, within the call's instruction
}

func (c call) frames() []frame {
	m := c.module
	if m.frames[c.offset] == nil {
		m.frames[c.offset] = m.lookUp(c.offset)
	}
	return m.frames[c.offset]
}

// frame is a function, and as much as is known of where in it.
type frame struct {
	Function string `json:"function,omitempty"`
	File     string `json:"file,omitempty"`
	Line     int    `json:"line,omitempty"`
	Module   string `json:"module"`
	Address  uint64 `json:"address"` // as addr2line takes it
}

func (f frame) String() string {
	where := fmt.Sprintf("%s+%#x", filepath.Base(f.Module), f.Address)
	if f.File != "" {
		where = fmt.Sprintf("%s:%d", f.File, f.Line)
	}
	if f.Function == "" {
		return where
	}
	return fmt.Sprintf("%s (%s)", f.Function, where)
}

// newSite finds the files at once, since the program may unload them.
func (c *Checker) newSite(p *process, returnAddresses []uint64) *site {
	if slices.ContainsFunc(returnAddresses, func(a uint64) bool { return p.mappingAt(a-1).path == "" }) {
		p.readMaps()
	}
	s := new(site)
	for _, address := range returnAddresses {
		m := p.mappingAt(address - 1)
		if m.path == "" {
			continue
		}
		if c.modules[m.path] == nil {
			c.modules[m.path] = &module{path: m.path, frames: map[uint64][]frame{}}
		}
		s.calls = append(s.calls, call{c.modules[m.path], address - 1 - m.start + m.offset})
	}
	return s
}

var verbsLibraries = []string{"libroced-", "libibverbs", "librxe-", "libasan.", "libtsan.", "libclang_rt."}

func (m *module) isOneOf(prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(filepath.Base(m.path), prefix) })
}

// caller returns the file that called libibverbs.
func (s *site) caller() *module {
	if s != nil {
		for _, c := range s.calls {
			if !c.module.isOneOf(verbsLibraries...) {
				return c.module
			}
		}
	}
	return new(module)
}

// ofTheProgram reports false for the functions of rdma-core's headers and of sanitizers, which are compiled into it.
func (f frame) ofTheProgram() bool {
	for _, header := range []string{"infiniband/verbs.h", "rdma/rdma_verbs.h"} {
		if strings.HasSuffix(f.File, header) {
			return false
		}
	}
	bare := strings.TrimLeft(f.Function, "_")
	if f.File == "" && strings.HasPrefix(bare, "ibv_") {
		return false
	}
	return !strings.HasPrefix(bare, "interceptor_") && !strings.Contains(f.Function, "__asan") && !strings.Contains(f.Function, "__sanitizer") &&
		f.Function != "free" && f.Function != "write"
}

// stack returns the innermost frames of the program's own code.
func (s *site) stack() []frame {
	if s == nil {
		return nil
	}
	if s.key != "" {
		return s.frames
	}
	var frames []frame
	for _, c := range s.calls {
		if len(frames) >= maxFrames || len(frames) > 0 && c.module.isOneOf("libc.so") {
			break
		}
		if c.module.isOneOf(verbsLibraries...) || len(frames) == 0 && c.module.isOneOf("librdmacm", "libc.so", "libstdc++") {
			continue
		}
		frames = append(frames, slices.DeleteFunc(slices.Clone(c.frames()), func(f frame) bool { return !f.ofTheProgram() })...)
	}
	s.frames = frames[:min(len(frames), maxFrames)]
	s.key = fmt.Sprint(s.frames)
	return s.frames
}
