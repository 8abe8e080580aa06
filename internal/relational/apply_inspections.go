package relational

import (
	"sync"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Up to manyTables, each is read whenever it is inspected. Past that, results are
// kept for so long that watching them all takes about one query in each inspectEvery.
const (
	manyTables   = 100
	inspectEvery = 10 * time.Millisecond
)

// inspections remembers what Inspect has found. While a run holds its epoch,
// only its own commits change that, and harm from outside, which may wait.
type inspections struct {
	mu     sync.Mutex
	tables map[change.Name]*inspection
}

type inspection struct {
	copy connector.Copy
	at   time.Time
}

// get returns a result if it is fresh, and else the way to keep one, which does nothing if it has been voided since.
func (c *inspections) get(name change.Name) (_ connector.Copy, fresh bool, keep func(connector.Copy)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if known := c.tables[name]; known != nil && time.Since(known.at) < time.Duration(len(c.tables)-manyTables)*inspectEvery {
		return known.copy, true, nil
	}
	if c.tables == nil {
		c.tables = map[change.Name]*inspection{}
	}
	next := new(inspection)
	c.tables[name] = next
	return connector.Copy{}, false, func(found connector.Copy) {
		c.mu.Lock()
		defer c.mu.Unlock()
		*next = inspection{found, time.Now()}
	}
}

func (c *inspections) void(name change.Name) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.tables, name)
}

func (c *inspections) voidAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.tables)
}
