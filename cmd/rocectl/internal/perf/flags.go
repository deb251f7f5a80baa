package perf

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var sizePattern = regexp.MustCompile(`^(\d{1,10}) ?(?:([kmg])i?)?b?$`)

// ParseSize reads a number of bytes, with an optional K, M or G for powers of 1024.
func ParseSize(text string) (int, error) {
	if m := sizePattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text))); m != nil {
		n, err := strconv.Atoi(m[1])
		shift := map[string]int{"k": 10, "m": 20, "g": 30}[m[2]]
		if err == nil && n >= 1 && n <= MaxSize>>shift {
			return n << shift, nil
		}
	}
	return 0, errors.New("give a whole number of bytes from 1 to 1G, such as 512, 4K or 1M")
}

// ParseSeconds reads a duration, which is in seconds if it has no unit.
func ParseSeconds(text string) (time.Duration, error) {
	d, err := time.ParseDuration(text)
	if err != nil {
		d, err = time.ParseDuration(text + "s")
	}
	if err != nil || d <= 0 || d > MaxDuration {
		return 0, fmt.Errorf("give a time above 0 and up to %.0fh, such as 10, 500ms or 1m", MaxDuration.Hours())
	}
	return d, nil
}
