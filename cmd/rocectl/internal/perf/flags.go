package perf

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Size is a flag for a number of bytes, with an optional K, M or G for powers of 1024.
type Size int

var sizePattern = regexp.MustCompile(`^(\d{1,10}) ?(?:([kmg])i?)?b?$`)

// Set parses the flag.
func (s *Size) Set(text string) error {
	if m := sizePattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text))); m != nil {
		n, err := strconv.Atoi(m[1])
		shift := map[string]int{"k": 10, "m": 20, "g": 30}[m[2]]
		if err == nil && n >= 1 && n <= MaxSize>>shift {
			*s = Size(n << shift)
			return nil
		}
	}
	return errors.New("give a whole number of bytes from 1 to 1G, such as 512, 4K or 1M")
}

func (s *Size) String() string { return strconv.Itoa(int(*s)) }

// Type names the flag's value.
func (*Size) Type() string { return "size" }

// Seconds is a flag for a duration, which is in seconds if it has no unit.
type Seconds time.Duration

// Set parses the flag.
func (s *Seconds) Set(text string) error {
	d, err := time.ParseDuration(text)
	if err != nil {
		d, err = time.ParseDuration(text + "s")
	}
	if err != nil || d <= 0 || d > MaxDuration {
		return fmt.Errorf("give a time above 0 and up to %.0fh, such as 10, 500ms or 1m", MaxDuration.Hours())
	}
	*s = Seconds(d)
	return nil
}

func (s *Seconds) String() string { return fmt.Sprint(time.Duration(*s).Seconds()) }

// Type names the flag's value.
func (*Seconds) Type() string { return "duration" }
