package cli

import (
	"runtime/debug"

	"github.com/tailrace/tailrace/internal/spec"
)

const (
	minMemory = 96 << 20
	// outsideHeap is what the Go runtime does not count: the program's code, and SQLite's own allocations.
	outsideHeap = 32 << 20
)

// setMemory holds the process to a budget.
func (a *app) setMemory(text string) error {
	budget, err := spec.ParseSize(text)
	if err == nil && budget < minMemory {
		err = usage("the budget is too small to work in").WithFix("give at least %s, with its unit", size(minMemory))
	}
	if err != nil {
		return spec.Place("--memory").Wrap(err)
	}
	a.memory = budget
	// The limit is soft, so it leaves room for the heap to overshoot.
	debug.SetMemoryLimit(budget - budget/8 - outsideHeap)
	// Buffers are reused and the live heap is small, so the default would collect far too often.
	debug.SetGCPercent(400)
	return nil
}
