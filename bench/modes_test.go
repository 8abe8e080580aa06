//go:build bench

package bench

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/lab"
)

const orderColumns = "id, customer_id, amount, weight, is_gift, order_date, updated_at, ref, status, address, attrs, coupon"

// applyMode tells how to check a mode's table after the backlog.
type applyMode struct {
	name string
	// added is how many rows each of the backlog's transactions adds to the table.
	added int
	// current selects the rows that must equal the source's relation.
	current, relation string
}

var applyModes = []applyMode{
	{"merge", 40, "t", "orders"},
	{"soft-delete", 50, "t WHERE _tr_op <> 'D'", "orders"},
	{"audit", 100, "t JOIN (SELECT max(_tr_seq) AS latest FROM t GROUP BY id) l ON _tr_seq = latest WHERE _tr_op <> 'D'", "orders"},
	{"history", 90, "t WHERE _tr_valid_to IS NULL", "orders"},
	{"append", 50, "t", "checks.inserted"},
}

// TestModes times one backlog into Delta in each apply mode.
func TestModes(t *testing.T) {
	s := newSource(t, orders)
	lakes := map[string][]lake{}
	for i := range *repetitions {
		for _, m := range applyModes {
			l := newLake(t, s, fmt.Sprint(m.name, i+1))
			s.run(t, l.command(t, "--once", "--tables", "orders", "--mode", m.name))
			lakes[m.name] = append(lakes[m.name], l)
		}
	}
	s.writeBacklog(t)
	lab.Exec(t, s.url, "CREATE SCHEMA checks; CREATE UNLOGGED TABLE checks.inserted AS SELECT * FROM gen(1, (SELECT max(id) FROM orders))")
	times := map[string]samples{}
	for i := range *repetitions {
		for _, m := range applyModes {
			l := lakes[m.name][i]
			t.Logf("running and checking pipeline %s", l.name)
			times[m.name] = append(times[m.name], s.run(t, l.command(t, "--once", "--tables", "orders", "--mode", m.name)))
			m.check(t, l)
		}
	}
	for _, m := range applyModes {
		report := newSection(t, "Backlog of orders, %d changes, mode %s", 100*s.transactions, m.name)
		report.time("tailrace", times[m.name])
		if m.name != "merge" {
			report.ratio("time against merge", times[m.name], times["merge"], goal{atMost: 2})
		}
		report.ownMemory(times[m.name])
	}
}

// check counts the table's rows, and compares the current ones with the source.
func (m applyMode) check(t *testing.T, l lake) {
	script, err := os.ReadFile("select_delta.py")
	must(t, err)
	current := t.TempDir()
	rows := lab.Python(t, string(script), l.tableDir(), "SELECT "+orderColumns+" FROM "+m.current, current)
	if want := fmt.Sprint(l.rows + m.added*l.transactions); strings.TrimSpace(string(rows)) != want {
		t.Fatalf("%s has %s rows, want %s", l.name, rows, want)
	}
	lab.RequireMirror(t, l.url, m.relation, current)
	must(t, os.RemoveAll(current))
	must(t, os.RemoveAll(l.root))
}
