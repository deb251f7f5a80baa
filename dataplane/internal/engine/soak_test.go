//go:build soak

package engine

import "testing"

func TestSoakSimulation(t *testing.T) { simulateSeeds(t, 20_000) }
