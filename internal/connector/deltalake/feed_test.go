package deltalake_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tailrace/tailrace/internal/change"
	tt "github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/lab"
)

const loadFeed = `import sys, deltalake, pyarrow as pa
feed = pa.table(deltalake.DeltaTable(sys.argv[1]).load_cdf(starting_version=0).read_all()).to_pylist()
feed.sort(key=lambda row: (row["_commit_version"], row["_change_type"] in ("insert", "update_postimage"), row["c0"]))
for row in feed:
    print(row["_change_type"], "|".join("NULL" if v is None else str(v) for k, v in row.items() if k[0] != "_"))
`

func readFeed(t *testing.T, dir string) []string {
	return strings.Split(strings.TrimSuffix(string(lab.Python(t, loadFeed, dir)), "\n"), "\n")
}

func TestChangeFeedHasBothImages(t *testing.T) {
	for _, deletes := range []string{"vectors", "rewrite"} {
		p := newPlace(t, deletes)
		p.feed = true
		d, s := p.drive(t), tt.Table("t", 1, tt.Int, tt.Int, tt.Text)
		batch := func() *change.Batch { return change.NewBatch(s) }
		d.Load(s, tt.Append(tt.Append(tt.Append(batch(), change.Insert, 1, 0, "a"), change.Insert, 2, 0, "b"), change.Insert, 3, 0, "c"))
		b := tt.Append(tt.Append(batch(), change.Update, 1, 5, tt.Unchanged{}), change.Update, 1, 6, tt.Unchanged{})
		d.Apply(tt.Append(tt.Append(tt.Append(tt.Append(b, change.Delete, 2), change.Insert, 4, 0, "d"), change.Insert, 9), change.Delete, 9))
		txn := d.Begin()
		d.Must(txn.Write(t.Context(), tt.Append(batch(), change.Truncate)), d.Commit(txn, s))

		want := []string{
			"insert 1|0|a", "insert 2|0|b", "insert 3|0|c",
			"update_preimage 1|0|a", "delete 2|0|b", "update_postimage 1|6|a", "insert 4|0|d",
			"delete 1|6|a", "delete 3|0|c", "delete 4|0|d",
		}
		if diff := cmp.Diff(want, readFeed(t, p.table(s))); diff != "" {
			t.Errorf("%s (-want +got):\n%s", deletes, diff)
		}
	}
}

// Replaying the feed, through our own compactions, gives the table.
func TestChangeFeedReplays(t *testing.T) {
	for keys := range 2 {
		p := newPlace(t, "")
		p.feed = true
		d, s := p.drive(t), tt.Table(fmt.Sprint("t", keys), keys, tt.Int, tt.Int, tt.Text)
		h := tt.History{Rand: rand.New(rand.NewPCG(4, 4)), Schema: s, Keys: 200}
		for range 30 {
			d.Apply(h.Next(1+h.Rand.IntN(40)), h.Next(2))
		}
		p.restart(t, d)
		var rows []string
		for _, line := range readFeed(t, p.table(s)) {
			kind, row, _ := strings.Cut(line, " ")
			if kind == "insert" || kind == "update_postimage" {
				rows = append(rows, row)
			} else if i := slices.Index(rows, row); i >= 0 {
				rows = slices.Delete(rows, i, i+1)
			} else {
				t.Fatalf("the feed has %q, and the table had no such row", line)
			}
		}
		slices.Sort(rows)
		if diff := cmp.Diff(lab.DeltaRows(t, p.table(s), "select * from t"), rows); diff != "" || len(rows) == 0 {
			t.Fatalf("(-table +feed):\n%s", diff)
		}
	}
}
