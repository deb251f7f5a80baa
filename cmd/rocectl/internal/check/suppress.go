package check

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/roced/roced/internal/cause"
)

// suppression passes over the findings that match all of its fields that are set.
type suppression struct {
	kind              cause.Kind
	library, function string // patterns for any call on the way to the finding's own place
}

// probing lists the functions in which libraries try out what a device can do, and expect refusals.
var probing = []suppression{
	{function: "fi_getinfo*"},
	{kind: beyondNIC, library: "libfabric"}, // it takes its sizes from what it has found there
	{function: "uct_md_open"}, {function: "uct_md_query*"}, {function: "uct_component_query"},
	{kind: cause.Unsupported, library: "libuct_ib"},
}

// parseSuppressions reads items such as leak, library=libucp and leak:function=Pool::*.
func parseSuppressions(items []string) (all []suppression, err error) {
	for item := range strings.FieldsSeq(strings.Join(items, " ")) {
		var s suppression
		name, pattern, hasPattern := strings.Cut(item, "=")
		kind, key, hasKind := strings.Cut(strings.ToLower(name), ":")
		if hasPattern && !hasKind {
			kind, key = "", kind
		}
		_, malformed := path.Match(pattern, "")
		switch {
		case !hasPattern && !hasKind:
		case key != "library" && key != "function" || pattern == "" || malformed != nil:
			return nil, fmt.Errorf("--check-suppress: %q is none of KIND, library=NAME, function=NAME and KIND:library=NAME; a NAME may have * and ?", item)
		case key == "library":
			s.library = pattern
		default:
			s.function = pattern
		}
		s.kind = cause.Kind(strings.ReplaceAll(strings.Trim(kind, "[]"), "_", "-"))
		if (hasKind || !hasPattern) && remedies[s.kind] == "" {
			kinds := strings.Trim(fmt.Sprint(slices.Sorted(maps.Keys(remedies))), "[]")
			return nil, fmt.Errorf("--check-suppress: no kind of finding is named %q; the kinds are %s", kind, strings.ReplaceAll(kinds, " ", ", "))
		}
		all = append(all, s)
	}
	return all, nil
}

func (s suppression) covers(f *finding) bool {
	if s.kind != "" && s.kind != f.Kind {
		return false
	}
	if s.library == "" && s.function == "" {
		return true
	}
	return f.origin != nil && slices.ContainsFunc(f.origin.calls, func(c call) bool {
		if s.function == "" { // the name may leave out the version
			return matches(path.Base(c.module.path), s.library, s.library+".*", s.library+"-*")
		}
		return slices.ContainsFunc(c.frames(), func(f frame) bool { return matches(f.Function, s.function) })
	})
}

func matches(name string, patterns ...string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		matched, _ := path.Match(pattern, name) // it has been checked
		return matched
	})
}
