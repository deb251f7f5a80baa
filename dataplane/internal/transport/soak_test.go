//go:build soak

package transport

import "testing"

func TestSoakSimulation(t *testing.T) { simulateSeeds(t, 100_000) }
