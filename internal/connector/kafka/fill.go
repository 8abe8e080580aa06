package kafka

import (
	"github.com/tailrace/tailrace/internal/change"
)

// filled returns b with no Unchanged cells, which it has only for rows that are
// gone from the source. Each takes its value from an earlier image in the batch,
// or else becomes Null and is counted as lost.
func filled(b *change.Batch) (_ *change.Batch, lost int64) {
	if !b.AnyUnchanged() {
		return b, 0
	}
	out := change.NewBatch(b.Schema)
	out.Ops, out.Origins = b.Ops, b.Origins
	// latest holds the row that each key was last given, and unknown the cells that were lost.
	latest, unknown := map[string]int{}, map[[2]int]bool{}
	identity := b.Schema.Identity()
	old, known := 0, false
	for row, op := range b.Ops {
		key := string(b.AppendIdentity(nil, row, identity))
		paired := row > 0 && b.Ops[row-1] == change.Before
		if !paired {
			old, known = latest[key]
		} else if b.Schema.WholeOld {
			old, known = row-1, true
		}
		for c := range b.Columns {
			switch v := &out.Columns[c]; {
			case b.Columns[c].States[row] != change.Unchanged:
				v.AppendRange(&b.Columns[c], row, row+1)
			case known && !unknown[[2]int{old, c}]:
				v.AppendRange(v, old, old+1)
			default:
				v.AppendEmpty(change.Null)
				unknown[[2]int{row, c}] = true
				lost++
			}
		}
		if latest[key] = row; op == change.Delete || op == change.Before {
			delete(latest, key)
		}
	}
	return out, lost
}
