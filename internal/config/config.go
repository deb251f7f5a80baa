// Package config gathers roced's settings from flags, ROCED_* variables and a
// YAML, TOML or JSON file, in that order of precedence.
package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"github.com/spf13/viper"

	"github.com/roced/roced/internal/settings"
)

// DefaultFile is read when neither a file nor an interface is named.
const DefaultFile = "/etc/roced/roced.yaml"

// Settings are the result of Load.
type Settings struct {
	Node                settings.Node
	LogLevel, LogFormat string

	interfaces []string
	link       settings.Link // what links have unless they override it
}

func defaults() *Settings {
	return &Settings{Node: settings.DefaultNode(), LogLevel: "info", LogFormat: "text", link: settings.DefaultLink("")}
}

// flagValue keeps a flag's text for Load, which parses it like any other source's.
type flagValue struct {
	text, kind string
	given      bool
}

func (f *flagValue) String() string { return f.text }
func (f *flagValue) Type() string   { return f.kind }

func (f *flagValue) Set(s string) error {
	if f.given && f.kind == "LIST" {
		s = f.text + "," + s
	}
	f.text, f.given = s, true
	return nil
}

// textFlag gives viper a flag's text as it is. Viper would read a switch's "yes" as false.
type textFlag struct{ flag *pflag.Flag }

func (f textFlag) HasChanged() bool    { return f.flag.Changed }
func (f textFlag) Name() string        { return f.flag.Name }
func (f textFlag) ValueString() string { return f.flag.Value.String() }
func (f textFlag) ValueType() string   { return "string" }

// AddFlags adds a flag for every setting, and returns the values of those that
// take one of a few words.
func AddFlags(flags *pflag.FlagSet) (choices map[string][]string) {
	choices = map[string][]string{}
	flags.Var(&flagValue{kind: "FILE"}, keyConfig, "YAML, TOML or JSON file; "+DefaultFile+" is read if neither this nor --interface is given")
	for _, s := range defaults().settings() {
		f := flags.VarPF(&flagValue{text: s.show(), kind: s.kind}, s.key, "", s.help)
		if s.kind == "bool" {
			f.NoOptDefVal = "true"
		}
		if s.allowed != nil {
			choices[s.key] = s.allowed
		}
	}
	return choices
}

// Load reads and checks the settings. flags went through AddFlags, or is nil.
// The result may have no link. An error names the source, the key and what is
// allowed.
func Load(flags *pflag.FlagSet) (*Settings, error) {
	if flags == nil {
		flags = new(pflag.FlagSet)
	}
	v := overrides(flags)

	// A roced that is given its interfaces by hand is not the installed service.
	byHand := v.IsSet(keyInterface)
	s := defaults()
	s.Node.File = v.GetString(keyConfig)
	if s.Node.File == "" && !byHand {
		if _, err := os.Stat(DefaultFile); !errors.Is(err, os.ErrNotExist) {
			s.Node.File = DefaultFile
		}
	}
	inFile := func(err error) error { return fmt.Errorf("%s: %w", s.Node.File, err) }

	var links any
	if s.Node.File != "" {
		var err error
		links, err = mergeFile(v, s.Node.File)
		if err != nil {
			return nil, inFile(err)
		}
	}
	if err := assignAll(s.settings(), v, flags); err != nil {
		return nil, err
	}
	if err := s.setLinks(links, byHand); err != nil {
		return nil, inFile(err)
	}
	return s, nil
}

// AddLimitFlags adds a flag for each limit.
func AddLimitFlags(flags *pflag.FlagSet) {
	for _, s := range defaults().limits() {
		flags.Var(&flagValue{text: s.show(), kind: s.kind}, s.key, "limit: "+s.help)
	}
}

// LoadLimits is Load for a lab, which takes only the limits, and no file. flags went through AddLimitFlags.
func LoadLimits(flags *pflag.FlagSet) (settings.Node, error) {
	s := defaults()
	err := assignAll(s.limits(), overrides(flags), flags)
	s.Node.NewLink = s.link
	return s.Node, err
}

// overrides holds the flags and the variables.
func overrides(flags *pflag.FlagSet) *viper.Viper {
	v := viper.New()
	v.SetEnvPrefix("roced")
	v.SetEnvKeyReplacer(strings.NewReplacer("-", "_"))
	v.AutomaticEnv()
	flags.VisitAll(func(f *pflag.Flag) { _ = v.BindFlagValue(f.Name, textFlag{f}) }) // fails only for nil
	return v
}

// assignAll gives the settings the values that v has. A bad one is a flag's or a variable's, since a file has been checked before.
func assignAll(all []setting, v *viper.Viper, flags *pflag.FlagSet) error {
	for _, s := range all {
		if !v.IsSet(s.key) {
			continue
		}
		if err := s.assign(v.Get(s.key)); err != nil {
			if flags.Changed(s.key) {
				return fmt.Errorf("--%s: %w", s.key, err)
			}
			return fmt.Errorf("ROCED_%s: %w", strings.ToUpper(strings.ReplaceAll(s.key, "-", "_")), err)
		}
	}
	return nil
}

// mergeFile puts a file's settings under the flags and variables of v, and returns its "links".
// It checks the whole file first, because viper passes over unknown keys, keys that
// differ only in case, and values that are overridden.
func mergeFile(v *viper.Viper, path string) (links any, err error) {
	members, err := readFile(path)
	if err == nil {
		members, err = normalize(members)
	}
	if err == nil {
		err = apply(members, defaults().settings(), keyLinks)
	}
	if err != nil {
		return nil, err
	}
	links = members[keyLinks]
	delete(members, keyLinks)
	return links, v.MergeConfigMap(members)
}

// setLinks makes a link of each interface, and applies the entries of "links".
// An entry adds its interface unless a flag or a variable gave the list.
func (s *Settings) setLinks(raw any, listIsFixed bool) error {
	s.Node.NewLink = s.link
	for _, name := range s.interfaces {
		link := s.link
		link.Interface = name
		s.Node.Links = append(s.Node.Links, link)
	}
	entries, ok := raw.([]any)
	if raw != nil && !ok {
		return fmt.Errorf("%s: must be a list whose entries each have the key %q", keyLinks, keyInterface)
	}
	overridden := map[string]bool{}
	for n, entry := range entries {
		link, err := s.linkEntry(entry)
		if err == nil && overridden[link.Interface] {
			err = fmt.Errorf("%s has an earlier entry; keep one", link.Interface)
		}
		if err == nil && link.Name != "" && slices.ContainsFunc(s.Node.Links, func(other settings.Link) bool { return other.Name == link.Name }) {
			err = fmt.Errorf("an earlier entry has the name %s too", link.Name)
		}
		if err != nil {
			return fmt.Errorf("%s, entry %d: %w", keyLinks, n+1, err)
		}
		overridden[link.Interface] = true
		if i := slices.Index(s.interfaces, link.Interface); i >= 0 {
			s.Node.Links[i] = link
		} else if !listIsFixed {
			s.Node.Links = append(s.Node.Links, link)
		}
	}
	return nil
}

func (s *Settings) linkEntry(entry any) (settings.Link, error) {
	link := s.link
	var names []string
	members, _ := entry.(map[string]any)
	members, err := normalize(members)
	if err == nil {
		err = apply(members, append(linkSettings(&link),
			setting{key: keyInterface, value: list(&names, checkInterface)}, setting{key: keyName, value: text(&link.Name, "NAME", settings.CheckDeviceName)}))
	}
	if err != nil {
		return link, err
	}
	if len(names) != 1 {
		return link, fmt.Errorf("needs the key %q, with one name", keyInterface)
	}
	link.Interface = names[0]
	return link, nil
}

// Print writes the settings in effect as a YAML file that gives the same again.
func (s *Settings) Print(w io.Writer) error {
	var b strings.Builder
	for _, setting := range s.settings()[1:] {
		fmt.Fprintf(&b, "%s: %s\n", setting.key, yamlValue(setting.show()))
	}
	fmt.Fprintf(&b, "%s:\n", keyLinks)
	for _, link := range s.Node.Links {
		fmt.Fprintf(&b, "  - %s: %q\n", keyInterface, link.Interface)
		if link.Name != "" {
			fmt.Fprintf(&b, "    %s: %q\n", keyName, link.Name)
		}
		for _, setting := range linkSettings(&link) {
			fmt.Fprintf(&b, "    %s: %s\n", setting.key, yamlValue(setting.show()))
		}
	}
	_, err := io.WriteString(w, b.String())
	return err
}

// yamlValue quotes everything but plain numbers and booleans.
func yamlValue(s string) string {
	if n, err := strconv.Atoi(s); err == nil && strconv.Itoa(n) == s || s == "true" || s == "false" {
		return s
	}
	return strconv.Quote(s)
}
