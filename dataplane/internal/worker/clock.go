package worker

import "github.com/roced/roced/dataplane/internal/engine"

// Now reads the clock that the engines are given.
func Now() engine.Time { return now() }
