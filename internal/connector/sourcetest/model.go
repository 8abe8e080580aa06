package sourcetest

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tailrace/tailrace/internal/change"
)

// Model is a copy of one table, kept as text. It is not safe for concurrent use.
type Model struct {
	// Schema may be replaced by one that extends it. Old rows get NULLs.
	Schema *change.Schema
	// Fault is what a stream gave up on this copy with.
	Fault error
	// rows holds, for each identity, the cells of every copy of that row.
	rows map[string][][]string
}

// NewModel returns an empty table.
func NewModel(s *change.Schema) *Model {
	return &Model{Schema: s, rows: map[string][][]string{}}
}

// Apply applies a batch as a target would, and fails if it breaks the rules of package change.
func (m *Model) Apply(b *change.Batch) error {
	if err := wellFormed(b); err != nil {
		return err
	}
	keyed := len(b.Schema.Key) > 0
	var old []string
	for row, op := range b.Ops {
		id := string(b.AppendIdentity(nil, row, b.Schema.Identity()))
		if op == change.Delete || op == change.Before {
			if old = m.take(id); old == nil && !keyed {
				return fmt.Errorf("%s has no row %s to remove", m.Schema.Name, cells(b, row))
			}
			continue
		}
		if op == change.Insert || row == 0 || b.Ops[row-1] != change.Before {
			if op == change.Update && !keyed {
				return fmt.Errorf("an Update of %s, which has no key, lacks its Before row", m.Schema.Name)
			}
			old = nil
		}
		if keyed {
			if replaced := m.take(id); old == nil {
				old = replaced
			}
		}
		values := cells(b, row)
		for c := range values {
			if b.Columns[c].States[row] != change.Unchanged {
				continue
			}
			if op != change.Update || c >= len(old) {
				return fmt.Errorf("no old row of %s fills the unchanged cell in %s", m.Schema.Name, values)
			}
			values[c] = old[c]
		}
		m.rows[id] = append(m.rows[id], values)
	}
	return nil
}

func (m *Model) take(id string) []string {
	copies := m.rows[id]
	if len(copies) == 0 {
		return nil
	}
	m.rows[id] = copies[1:]
	return copies[0]
}

func wellFormed(b *change.Batch) error {
	for c := range b.Columns {
		v := &b.Columns[c]
		if len(v.States) != b.Len() || v.Offset(b.Len()) != len(v.Data) {
			return fmt.Errorf("column %q does not hold %d whole cells", b.Schema.Columns[c].Name, b.Len())
		}
	}
	for row, op := range b.Ops {
		if op == change.Before && (row+1 == b.Len() || b.Ops[row+1] != change.Update) {
			return fmt.Errorf("a Before row of %s is not followed by an Update", b.Schema.Name)
		}
	}
	return nil
}

func cells(b *change.Batch, row int) []string {
	values := make([]string, len(b.Columns))
	for c := range values {
		values[c] = b.Literal(row, c)
	}
	return values
}

// Rows returns the rows, sorted, each in the form `1|"text"|NULL`.
func (m *Model) Rows() []string {
	rows := []string{}
	for _, copies := range m.rows {
		for _, values := range copies {
			rows = append(rows, strings.Join(values, "|")+strings.Repeat("|NULL", len(m.Schema.Columns)-len(values)))
		}
	}
	slices.Sort(rows)
	return rows
}

// Expect fails the test unless the copy is sound and holds these rows, in any order.
func (m *Model) Expect(t testing.TB, rows ...string) {
	t.Helper()
	if m.Fault != nil {
		t.Fatalf("the copy of %s failed: %v", m.Schema.Name, m.Fault)
	}
	want := append([]string{}, rows...)
	slices.Sort(want)
	if got := m.Rows(); !slices.Equal(want, got) {
		t.Fatalf("rows of %s (-want +got):\n%s", m.Schema.Name, cmp.Diff(want, got))
	}
}
