package postgres

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// lookupRows is the most keys in one query.
const lookupRows = 5000

// An extension's type keeps its = outside our search path, and only that one can use the key's index.
const equalsQuery = `
SELECT ARRAY(SELECT coalesce((
    SELECT o.oprnamespace::regnamespace::text FROM pg_opclass c
    JOIN pg_amop a ON a.amopfamily = c.opcfamily AND a.amoplefttype = c.opcintype
    JOIN pg_operator o ON o.oid = a.amopopr AND o.oprname = '='
    WHERE c.oid = (SELECT indclass[place] FROM pg_index WHERE indexrelid = $1) LIMIT 1), 'pg_catalog')
  FROM generate_series(0, $2::int - 1) place ORDER BY place)`

func (snap *snapshot) Lookup(ctx context.Context, keys *change.Batch, emit connector.Emit) error {
	s := keys.Schema
	t, err := snap.table(s)
	if err != nil {
		return err
	}
	if len(s.Key) == 0 {
		return reload(s, "it has no key to look rows up by")
	}
	var schemas, matches []string
	if err := snap.source.askRow(ctx, equalsQuery, []any{t.relation.KeyIndex, len(s.Key)}, &schemas); err != nil {
		return err
	}
	for i, c := range s.Key {
		matches = append(matches, fmt.Sprintf("t.%s OPERATOR(%s.=) k.column%d::%s", quote(s.Columns[c].Name), schemas[i], i+1, s.Columns[c].Native))
	}
	for start := 0; start < keys.Len(); start += lookupRows {
		var rows []string
		for row := start; row < min(start+lookupRows, keys.Len()); row++ {
			var values []string
			for _, c := range s.Key {
				values = append(values, literal(inputText(s.Columns[c].Type, keys.Columns[c].Cell(row))))
			}
			rows = append(rows, "("+strings.Join(values, ",")+")")
		}
		join := " JOIN (VALUES " + strings.Join(rows, ",") + ") k ON " + strings.Join(matches, " AND ")
		if err := snap.read(ctx, t, s, t.relation, join, emit); err != nil {
			return err
		}
	}
	return nil
}

var quoteElement = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// inputText returns a cell as the server reads it.
func inputText(t change.Type, cell []byte) string {
	if t.Kind == change.List {
		var elements []string
		for element, present := range change.Elements(cell) {
			if present {
				elements = append(elements, `"`+quoteElement.Replace(inputText(*t.Elem, element))+`"`)
			} else {
				elements = append(elements, "NULL")
			}
		}
		return "{" + strings.Join(elements, ",") + "}"
	}
	text := t.Format(cell)
	if t.Kind != change.Date && t.Kind != change.Timestamp && t.Kind != change.TimestampTZ || strings.HasSuffix(text, "infinity") {
		return text
	}
	moment := time.UnixMicro(change.Int(cell)).UTC()
	if t.Kind == change.Date {
		moment = time.Unix(change.Int(cell)*86400, 0).UTC()
	}
	year, era := moment.Year(), ""
	if year < 1 {
		year, era = 1-year, " BC"
	}
	return fmt.Sprintf("%04d%s%s", year, moment.Format("-01-02 15:04:05.999999"), era)
}

// AwaitVisible implements connector.Awaiter. A transaction lets go of the lock on
// its own id only once others see it, which a synchronous standby can delay.
func (s *source) AwaitVisible(ctx context.Context, origins []change.Origin) error {
	xids := make([]string, len(origins))
	for i, o := range origins {
		xids[i] = o.ID
	}
	for wait := time.Millisecond; ; wait = min(2*wait, time.Second) {
		var hidden bool
		err := s.askRow(ctx, `SELECT EXISTS (SELECT FROM pg_locks WHERE locktype = 'transactionid' AND transactionid::text = ANY ($1::text[]))`, []any{xids}, &hidden)
		if err != nil || !hidden {
			return err
		} else if err := pause(ctx, wait); err != nil {
			return err
		}
	}
}
