package targettest

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
)

// History makes random changes to a table of (Int, Int, Text), with a key or with none.
type History struct {
	Rand   *rand.Rand
	Schema *change.Schema
	// Keys is how many different keys there can be, and Padding the size of most texts.
	Keys, Padding int

	rows []historyRow
	used map[int]bool
}

type historyRow struct {
	key, n int
	text   any
}

// Next returns a batch of n changes that follows the earlier ones.
func (h *History) Next(n int) *change.Batch {
	if h.used == nil {
		h.used = map[int]bool{}
	}
	b, keyed := change.NewBatch(h.Schema), len(h.Schema.Key) > 0
	for range n {
		row := historyRow{key: h.Rand.IntN(h.Keys), n: h.Rand.IntN(2)}
		if h.Rand.IntN(4) > 0 && keyed {
			row.text = fmt.Sprint(h.Rand.Uint64()) + strings.Repeat("x", h.Padding)
		} else if h.Rand.IntN(2) > 0 {
			row.text = ""
		}
		free := !keyed || !h.used[row.key]
		if len(h.rows) == 0 || free && h.Rand.IntN(2) == 0 {
			Append(b, change.Insert, row.key, row.n, row.text)
			h.rows, h.used[row.key] = append(h.rows, row), true
			continue
		}
		i := h.Rand.IntN(len(h.rows))
		old := h.rows[i]
		identity := []any{old.key, old.n, old.text}
		if delete(h.used, old.key); keyed {
			identity = identity[:1]
		}
		if h.Rand.IntN(5) == 0 {
			Append(b, change.Delete, identity...)
			h.rows = slices.Delete(h.rows, i, i+1)
			continue
		}
		if free {
			Append(b, change.Before, identity...)
		} else {
			row.key = old.key
		}
		if keyed && h.Rand.IntN(2) == 0 {
			row.text = old.text
			Append(b, change.Update, row.key, row.n, Unchanged{})
		} else {
			Append(b, change.Update, row.key, row.n, row.text)
		}
		h.rows[i], h.used[row.key] = row, true
	}
	return b
}
