package dataplane

import "github.com/roced/roced/dataplane/internal/memory"

// ForkedChild is the memory of a process that has inherited a client by fork. A RegionSpec can name it.
type ForkedChild = memory.Process

// AddForkedChild uses only the fields of cfg that lead to memory. RemoveForkedChild must follow, before the client closes.
func (c *Client) AddForkedChild(cfg ClientConfig) (*ForkedChild, error) {
	if cfg.Mem == nil {
		return memory.AsForkedChild(nil), nil
	}
	process, err := cfg.openProcess()
	if err != nil {
		return nil, err
	}
	return memory.AsForkedChild(process), nil
}

// RemoveForkedChild lets go of a forked child's memory. Its regions keep their keys.
func (c *Client) RemoveForkedChild(child *ForkedChild) {
	child.Leave()
	_ = c.afterCopies(child.Close) // if pages stay blocked, it runs when they stop
}
