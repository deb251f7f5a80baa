package config

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxFileBytes = 1 << 20

// readFile returns the file's members, whose keys are not yet checked.
func readFile(path string) (map[string]any, error) {
	format := strings.ToLower(strings.TrimPrefix(filepath.Ext(path), "."))
	f, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), maxFileBytes+1))
	switch {
	case err != nil:
		return nil, err
	case len(data) > maxFileBytes:
		return nil, fmt.Errorf("a configuration file has at most %s", formatSize(maxFileBytes))
	case len(data) == 0: // such as /dev/null
		return nil, nil
	case !slices.Contains([]string{"yaml", "yml", "toml", "json"}, format):
		return nil, errors.New("the name must end in .yaml, .yml, .toml or .json, which gives the format")
	}
	return decode(format, data)
}

// normalKey makes XDP_MODE, xdp_mode and Xdp-Mode the key xdp-mode.
func normalKey(key string) string {
	return strings.NewReplacer("_", "-", " ", "-").Replace(strings.ToLower(strings.TrimSpace(key)))
}

// normalize gives members their usual keys.
func normalize(members map[string]any) (map[string]any, error) {
	normal, spelt := map[string]any{}, map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(members)) {
		name := normalKey(key)
		if other, twice := spelt[name]; twice {
			return nil, fmt.Errorf("%q and %q are the same key; keep one", other, key)
		}
		spelt[name], normal[name] = key, members[key]
	}
	return normal, nil
}

// apply sets each member, and refuses one that is neither a setting nor in extra.
func apply(members map[string]any, known []setting, extra ...string) error {
	for _, key := range slices.Sorted(maps.Keys(members)) {
		i := slices.IndexFunc(known, func(s setting) bool { return s.key == key })
		switch {
		case i >= 0 && members[key] == nil: // a key with no value keeps its default
		case i >= 0:
			if err := known[i].assign(members[key]); err != nil {
				return fmt.Errorf("%s: %w", key, err)
			}
		case !slices.Contains(extra, key):
			keys := slices.Clone(extra)
			for _, s := range known {
				keys = append(keys, s.key)
			}
			slices.Sort(keys)
			return fmt.Errorf("unknown key %q; the keys are %s", key, strings.Join(keys, ", "))
		}
	}
	return nil
}

// assign sets a value as a file, a flag or a variable gave it.
func (s setting) assign(raw any) error {
	parts, isList := raw.([]any)
	if isList && s.kind != "LIST" {
		return errors.New("takes one value, not a list")
	}
	if !isList {
		parts = []any{raw}
	}
	words := make([]string, len(parts))
	for i, part := range parts {
		switch v := part.(type) {
		case float64: // every number of JSON
			words[i] = strconv.FormatFloat(v, 'f', -1, 64)
		case string, bool, int, int64, uint64:
			words[i] = strings.TrimSpace(fmt.Sprint(v))
		default:
			return errors.New("takes plain values, not a table or a date; settings for one interface go under \"links\"")
		}
	}
	given := strings.Join(words, ",")
	if err := s.set(given); err != nil {
		return fmt.Errorf("bad value %q: %w", given, err)
	}
	return nil
}
