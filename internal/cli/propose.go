package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// proposal is a type for a Numeric column, drawn from its values.
type proposal struct {
	Column string
	// Type is a Decimal, or zero if the column is best left as text.
	Type change.Type
	Why  string
}

// A table's sample is the first rows of chunks that are spread over it.
const (
	sampleChunks = 16
	sampleRows   = 1_000_000
	sampleBytes  = 256 << 20
)

// The digits that a proposal leaves for later values, where there is room.
const (
	spareWhole    = 4
	spareFraction = 2
)

// propose reads a sample of each table that has Numeric columns, and proposes their types.
func propose(ctx context.Context, source connector.Source, tables []connector.Table) (map[change.Name][]proposal, error) {
	proposals := map[change.Name][]proposal{}
	for _, t := range tables {
		if t.Fault != nil || !slices.ContainsFunc(t.Columns, func(c change.Column) bool { return c.Type.Kind == change.Numeric }) {
			continue
		}
		// A snapshot for each table holds the source's locks and old rows the least.
		snapshot, err := source.Snapshot(ctx, []change.Name{t.Name}, false)
		if err != nil {
			return nil, err
		}
		for _, now := range snapshot.Tables() {
			proposals[t.Name], err = proposeFor(ctx, snapshot, now.Schema)
		}
		if err = errors.Join(err, snapshot.Close()); err != nil {
			return nil, fmt.Errorf("%s: %w", t.Name, err)
		}
	}
	return proposals, nil
}

var errEnough = errors.New("the sample is large enough")

func proposeFor(ctx context.Context, snapshot connector.Snapshot, s *change.Schema) ([]proposal, error) {
	// As text, no value of another column can fail the copy.
	text := *s
	text.Columns = slices.Clone(s.Columns)
	var numeric []int
	for i, c := range s.Columns {
		if text.Columns[i].Type = (change.Type{Kind: change.String}); c.Type.Kind == change.Numeric {
			numeric = append(numeric, i)
		}
	}
	chunks, err := snapshot.Split(ctx, s, sampleChunks)
	if err != nil {
		return nil, err
	}
	seen, reads := make([]digits, len(s.Columns)), min(len(chunks), sampleChunks)
	whole := reads == len(chunks)
	var rows, size int
	for n := range reads {
		err := snapshot.Copy(ctx, &text, chunks[n*(len(chunks)-1)/max(reads-1, 1)], func(b *change.Batch) error {
			if rows >= sampleRows/reads*(n+1) || size >= sampleBytes/reads*(n+1) {
				return errEnough
			}
			rows, size = rows+b.Len(), size+b.Size()
			for _, c := range numeric {
				seen[c].add(&b.Columns[c])
			}
			return nil
		})
		if errors.Is(err, errEnough) {
			whole = false
		} else if err != nil {
			return nil, err
		}
	}
	basis := fmt.Sprintf("all %d rows", rows)
	if !whole {
		basis = fmt.Sprintf("a sample of %d rows", rows)
	}
	var proposals []proposal
	for _, c := range numeric {
		proposals = append(proposals, seen[c].propose(s.Columns[c].Name, basis))
	}
	return proposals, nil
}

// digits is the most that a column's values have before and after the point.
type digits struct {
	whole, fraction int
	seen, odd       bool
}

func (d *digits) add(v *change.Vector) {
	for row, state := range v.States {
		if state != change.Present {
			continue
		}
		whole, fraction, _ := bytes.Cut(bytes.TrimPrefix(v.Cell(row), []byte("-")), []byte("."))
		d.seen = true
		d.odd = d.odd || len(whole)+len(fraction) == 0 || bytes.ContainsFunc(whole, notDigit) || bytes.ContainsFunc(fraction, notDigit)
		d.whole = max(d.whole, len(bytes.TrimLeft(whole, "0")))
		d.fraction = max(d.fraction, len(bytes.TrimRight(fraction, "0")))
	}
}

func notDigit(r rune) bool { return r < '0' || r > '9' }

func (d digits) propose(column, basis string) proposal {
	p := proposal{Column: column, Why: fmt.Sprintf("up to %d digits before the point and %d after, in %s", d.whole, d.fraction, basis)}
	room := change.MaxPrecision - d.whole - d.fraction
	switch {
	case !d.seen:
		p.Why = "there is no value to judge by, in " + basis
	case d.odd:
		p.Why = "it holds NaN, infinity or another value that no decimal can"
	case room < 0:
		p.Why = fmt.Sprintf("a decimal has up to %d digits, and it has %s", change.MaxPrecision, p.Why)
	default:
		p.Type = change.Type{Kind: change.Decimal, Precision: change.MaxPrecision, Scale: d.fraction + min(spareFraction, max(room-spareWhole, 0))}
		// Up to 18 digits take half the space, and more cost the same as 38.
		if d.whole+spareWhole+p.Type.Scale <= 18 {
			p.Type.Precision = 18
		}
	}
	return p
}
