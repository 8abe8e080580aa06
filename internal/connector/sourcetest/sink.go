package sourcetest

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

// Txn is a transaction as a Sink received it.
type Txn struct {
	At, Through change.Position
	Committed   time.Time
	// Changes has a line for each row that a copy got, such as `insert pets 1|"Rex"`.
	// Delete and Before rows show their identity only.
	Changes []string
}

// Sink records a stream, applies it to models, and fails on any call that
// breaks the contract. Read its fields from its hooks, or once the stream has returned.
type Sink struct {
	// Txns holds the transactions that changed a copy.
	Txns []Txn
	// Position is the latest that Commit or Idle reported.
	Position change.Position
	// Idles counts the calls of Idle.
	Idles int
	// OnCommit, if set, runs when a transaction has been applied.
	OnCommit func()
	// OnDrift, if set, runs in Drifted, and may replace the models' schemas.
	OnDrift func(table string)

	models  []*Model
	batches map[*Model]*change.Batch
	open    *Txn
	// reached ends the stream by returning an error.
	reached func(change.Position) error
}

// NewSink returns a sink that feeds the models.
func NewSink(models ...*Model) *Sink {
	return &Sink{models: models, batches: map[*Model]*change.Batch{}}
}

// Changes returns the lines of all the transactions, in order.
func (s *Sink) Changes() []string {
	var lines []string
	for _, txn := range s.Txns {
		lines = append(lines, txn.Changes...)
	}
	return lines
}

// Begin implements connector.Sink.
func (s *Sink) Begin(txn change.Txn) error {
	if !s.Position.Before(txn.At) {
		return fmt.Errorf("a transaction began at %q, which the position %q already covers", txn.At.At, s.Position.At)
	} else if s.open == nil {
		s.open = new(Txn)
	} else if !s.open.At.Before(txn.At) {
		return fmt.Errorf("a transaction began at %q after one at %q", txn.At.At, s.open.At.At)
	}
	s.open.At, s.open.Committed = txn.At, txn.Time
	return nil
}

// Batches implements connector.Sink.
func (s *Sink) Batches(table string) ([]*change.Batch, error) {
	if err := s.apply(); err != nil {
		return nil, err
	}
	var batches []*change.Batch
	for _, m := range s.models {
		if m.Schema.ID == table && m.Fault == nil {
			if b := s.batches[m]; b == nil || b.Schema != m.Schema {
				s.batches[m] = change.NewBatch(m.Schema)
			}
			batches = append(batches, s.batches[m])
		}
	}
	return batches, nil
}

var verbs = map[change.Op]string{change.Insert: "insert", change.Update: "update", change.Delete: "delete", change.Before: "before"}

// apply moves what has been appended into the models.
func (s *Sink) apply() error {
	if s.open == nil {
		return errors.New("a change or a commit came outside a transaction")
	}
	for _, m := range s.models {
		b := s.batches[m]
		if b == nil || m.Fault != nil {
			continue
		}
		if err := m.Apply(b); err != nil {
			return err
		}
		for row, op := range b.Ops {
			values := cells(b, row)
			if op == change.Delete || op == change.Before {
				values = nil
				for _, c := range b.Schema.Identity() {
					values = append(values, b.Literal(row, c))
				}
			}
			s.open.Changes = append(s.open.Changes, verbs[op]+" "+b.Schema.Name.Table+" "+strings.Join(values, "|"))
		}
		b.Truncate(0)
	}
	return nil
}

// Drifted implements connector.Sink.
func (s *Sink) Drifted(table string) error {
	if s.OnDrift != nil {
		s.OnDrift(table)
	}
	return nil
}

// Truncate implements connector.Sink.
func (s *Sink) Truncate(table string) error {
	if err := s.apply(); err != nil {
		return err
	}
	for _, m := range s.models {
		if m.Schema.ID == table {
			clear(m.rows)
			s.open.Changes = append(s.open.Changes, "truncate "+m.Schema.Name.Table)
		}
	}
	return nil
}

// Fail implements connector.Sink.
func (s *Sink) Fail(b *change.Batch, fault error) error {
	i := slices.IndexFunc(s.models, func(m *Model) bool { return s.batches[m] == b })
	if i < 0 || fault == nil {
		return errors.New("a failure lacks its fault, or names a batch that the sink did not give out")
	}
	s.models[i].Fault = fault
	return nil
}

// Commit implements connector.Sink.
func (s *Sink) Commit(through change.Position) error {
	if err := s.apply(); err != nil {
		return err
	}
	txn := *s.open
	if through.Before(txn.At) {
		return fmt.Errorf("the commit position %q does not cover its transaction at %q", through.At, txn.At.At)
	}
	txn.Through, s.open = through, nil
	if len(txn.Changes) > 0 {
		s.Txns = append(s.Txns, txn)
	}
	if s.OnCommit != nil {
		s.OnCommit()
	}
	return s.advance(through)
}

// Idle implements connector.Sink.
func (s *Sink) Idle(through change.Position) error {
	if s.open != nil {
		return errors.New("the stream was idle inside a transaction")
	}
	s.Idles++
	return s.advance(through)
}

func (s *Sink) advance(to change.Position) error {
	if to.Before(s.Position) || !s.Position.IsZero() && len(to.At) != len(s.Position.At) {
		return fmt.Errorf("the position went from %q to %q", s.Position.At, to.At)
	}
	s.Position = to
	if s.reached == nil {
		return nil
	}
	return s.reached(to)
}
