package config

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/roced/roced/internal/settings"
)

// A lab takes its limits as a daemon does, but from no file.

func (s *Settings) limits() []setting {
	return slices.DeleteFunc(s.settings(), func(s setting) bool { return !strings.HasPrefix(s.key, "max-") })
}

// AddLimitFlags adds a flag for each limit.
func AddLimitFlags(flags *pflag.FlagSet) {
	for _, s := range defaults().limits() {
		flags.Var(&flagValue{text: s.show(), kind: s.kind}, s.key, "limit: "+s.help)
	}
}

// LoadLimits returns the default node with the limits of flags, which went through AddLimitFlags, and of the variables.
func LoadLimits(flags *pflag.FlagSet) (settings.Node, error) {
	s := defaults()
	for _, limit := range s.limits() {
		source, value := variableOf(limit.key), os.Getenv(variableOf(limit.key))
		if flags.Changed(limit.key) {
			source, value = "--"+limit.key, flags.Lookup(limit.key).Value.String()
		} else if value == "" {
			continue
		}
		if err := limit.assign(value); err != nil {
			return s.Node, fmt.Errorf("%s: %w", source, err)
		}
	}
	s.Node.NewLink = s.link
	return s.Node, nil
}

func variableOf(key string) string {
	return "ROCED_" + strings.ToUpper(strings.ReplaceAll(key, "-", "_"))
}
