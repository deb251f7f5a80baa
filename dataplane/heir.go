package dataplane

import "github.com/roced/roced/dataplane/internal/memory"

// Heir is the memory of a process that has inherited a client by fork. A RegionSpec can name it.
type Heir = memory.Heir

// AddHeir uses only the fields of cfg that lead to memory. RemoveHeir must follow, before the client closes.
func (c *Client) AddHeir(cfg ClientConfig) (*Heir, error) {
	if cfg.Mem == nil {
		return memory.NewHeir(nil), nil
	}
	process, err := cfg.openProcess()
	if err != nil {
		return nil, err
	}
	return memory.NewHeir(process), nil
}

// RemoveHeir lets go of an heir's memory. Its regions keep their keys.
func (c *Client) RemoveHeir(h *Heir) {
	h.Leave()
	_ = c.afterCopies(h.Close) // if pages stay blocked, it runs when they stop
}
