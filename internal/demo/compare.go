package demo

import (
	"context"
	"database/sql"
	"fmt"
	"strconv"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Comparison is how a table's copy differs from the table. A row with a wrong
// value is both missing and extra.
type Comparison struct {
	Table   string `json:"table"`
	Rows    int64  `json:"rows"`
	Missing int64  `json:"missing"`
	Extra   int64  `json:"extra"`
	// Example is one of the rows that differ, or "" if none does.
	Example string `json:"example,omitempty"`
}

// Scan reads a table's copy, as connector.Target's method of that name does.
type Scan func(context.Context, change.Name, connector.Emit) error

// Compare compares every row of the shop, read by plain SQL, with its copy.
func (s *Shop) Compare(ctx context.Context, scan Scan) ([]Comparison, error) {
	var all []Comparison
	for _, table := range tables {
		name := change.Name{Schema: "main", Table: table}
		c := Comparison{Table: name.String()}
		// balance counts a row up for the shop, and down for the copy.
		balance := map[string]int64{}
		err := s.read(ctx, table, func(row string) {
			balance[row]++
			c.Rows++
		})
		if err != nil {
			return nil, fmt.Errorf("reading %s: %w", name, err)
		}
		err = scan(ctx, name, func(b *change.Batch) error {
			cells := make([]string, len(b.Columns))
			for row := range b.Len() {
				for i := range cells {
					cells[i] = b.Literal(row, i)
				}
				balance[strings.Join(cells, ", ")]--
			}
			return nil
		})
		if err != nil {
			return nil, fmt.Errorf("reading the copy of %s: %w", name, err)
		}
		for row, n := range balance {
			if n != 0 {
				c.Missing, c.Extra, c.Example = c.Missing+max(n, 0), c.Extra+max(-n, 0), row
			}
		}
		all = append(all, c)
	}
	return all, nil
}

func (s *Shop) read(ctx context.Context, table string, emit func(row string)) error {
	rows, err := s.db.QueryContext(ctx, "SELECT * FROM "+table)
	if err != nil {
		return err
	}
	defer rows.Close()
	columns, err := rows.Columns()
	if err != nil {
		return err
	}
	cells, into := make([]string, len(columns)), make([]any, len(columns))
	for i := range cells {
		into[i] = literal{&cells[i]}
	}
	for rows.Next() {
		if err := rows.Scan(into...); err != nil {
			return err
		}
		emit(strings.Join(cells, ", "))
	}
	return rows.Err()
}

// literal scans a value into the text that change.Batch.Literal gives for it.
type literal struct{ text *string }

var _ sql.Scanner = literal{}

func (l literal) Scan(value any) error {
	switch v := value.(type) {
	case nil:
		*l.text = "NULL"
	case string:
		*l.text = strconv.Quote(v)
	default:
		*l.text = fmt.Sprint(v)
	}
	return nil
}
