package dataplane

import "github.com/roced/roced/dataplane/internal/port"

// Switch joins devices of one process in memory. Its zero value is ready for use.
type Switch = port.Switch
