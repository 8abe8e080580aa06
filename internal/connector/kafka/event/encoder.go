package event

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"strconv"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

// Event is the content of one record. A tombstone's Value is nil.
type Event struct {
	Key, Value, ID []byte
	// OldKey or NewKey is the other key of a key change, as JSON.
	OldKey, NewKey []byte
}

// Options are the choices that need no change in a consumer.
type Options struct {
	// Name starts each event's id, and tells tables apart in a shared topic.
	Name       string
	Tombstones bool
	// KeyedTruncates gives a truncate a key of nulls, since a compacted topic takes no record without a key.
	KeyedTruncates bool
	// KeyID and ValueID are the registry's numbers for Plan.AvroSchemas.
	KeyID, ValueID uint32
}

// Encoder encodes one table's changes with no allocation. It is not safe for concurrent use.
type Encoder struct {
	*Plan
	Options
	w   writer
	all []int
	// These start a key with no nulls, any other key, and a value; tail ends each.
	strictHead, keyHead, valueHead, tail []byte

	b *change.Batch
	// load names the load that b belongs to, or is "".
	load string
	// next is the index of the origin to come, and first the ordinal that row 0 would have in the current one.
	next  int
	first int64
	now   time.Time
	// id, source and times are the parts that the events of one origin share.
	id, source, times []byte
	events            []Event
}

// NewEncoder returns an encoder for a plan.
func NewEncoder(p *Plan, o Options) *Encoder {
	e := &Encoder{Plan: p, Options: o, all: p.Schema.All()}
	e.w.avro = p.Format == Avro
	switch {
	case p.Format == Avro:
		e.keyHead, e.valueHead = binary.BigEndian.AppendUint32([]byte{0}, o.KeyID), binary.BigEndian.AppendUint32([]byte{0}, o.ValueID)
		e.strictHead = e.keyHead
	case p.Schemas:
		head := func(n node) []byte {
			schema, _ := json.Marshal(n) // of structs, maps and strings
			return []byte(`{"schema":` + string(schema) + payloadLabel)
		}
		e.strictHead, e.keyHead, e.valueHead, e.tail = head(p.keyNode(true)), head(p.keyNode(false)), head(p.envelopeNode()), []byte("}")
	}
	return e
}

const payloadLabel = `,"payload":`

// Start readies the encoder for the rows of b, which has no Unchanged cells. If
// load is not "", it stands for the position in their ids, and Inserts are reads.
func (e *Encoder) Start(b *change.Batch, load string, now time.Time) {
	e.b, e.load, e.next, e.now = b, load, 0, now
	if len(b.Origins) == 0 {
		e.setOrigin(change.Origin{})
	}
	w := &e.w
	w.buf = e.times[:0]
	w.syntax(`,"ts_ms":`)
	w.optionalLong(now.UnixMilli(), true)
	w.syntax(`,"ts_us":`)
	w.optionalLong(now.UnixMicro(), true)
	w.syntax(`,"ts_ns":`)
	w.optionalLong(now.UnixNano(), true)
	e.times = w.buf
}

// Row appends the events of the next row to buf, and returns them. The events
// are valid until the next call, and their bytes as long as buf's are.
func (e *Encoder) Row(buf []byte, row int) (_ []byte, _ []Event, err error) {
	b := e.b
	for ; e.next < len(b.Origins) && b.Origins[e.next].Row <= row; e.next++ {
		e.setOrigin(b.Origins[e.next])
	}
	e.w.buf, e.events = buf, e.events[:0]
	switch op := b.Ops[row]; {
	case op == change.Before: // its Update tells of it
	case op == change.Truncate:
		err = e.add('t', row, none, none)
	case op == change.Delete:
		err = e.delete(row, nil)
	case op == change.Insert && e.load != "":
		err = e.add('r', row, none, row)
	case op == change.Insert:
		err = e.add('c', row, none, row)
	case row > 0 && b.Ops[row-1] == change.Before:
		err = e.replace(row-1, row)
	default:
		err = e.add('u', row, none, row)
	}
	return e.w.buf, e.events, err
}

// none stands for an image that an event does not have.
const none = -1

func (e *Encoder) replace(old, row int) error {
	keyed, moved := len(e.Schema.Key) > 0, false
	for _, c := range e.Schema.Key {
		v := &e.b.Columns[c]
		moved = moved || v.States[old] != v.States[row] || !bytes.Equal(v.Cell(old), v.Cell(row))
	}
	switch {
	case keyed && !moved && !e.b.Schema.WholeOld:
		return e.add('u', row, none, row)
	case !moved && (keyed || e.Format != Flat):
		return e.add('u', row, old, row)
	}
	oldKey, newKey := e.keyAsJSON(old), e.keyAsJSON(row)
	if err := e.delete(old, newKey); err != nil {
		return err
	}
	err := e.add('c', row, none, row)
	e.events[len(e.events)-1].OldKey = oldKey
	return err
}

func (e *Encoder) delete(row int, newKey []byte) error {
	err := e.add('d', row, row, none)
	event := &e.events[len(e.events)-1]
	if event.NewKey = newKey; e.Tombstones && event.Key != nil {
		start := len(e.w.buf)
		e.w.buf = append(append(e.w.buf, event.ID...), ".t"...)
		e.events = append(e.events, Event{Key: event.Key, ID: e.w.buf[start:], NewKey: newKey})
	}
	return err
}

// add appends an event with the key and the id of a row, and with those rows as its images.
func (e *Encoder) add(op byte, row, before, after int) error {
	var event Event
	w := &e.w
	if len(e.Schema.Key) > 0 && (op != 't' || e.KeyedTruncates) {
		start, head := len(w.buf), e.strictHead
		for _, c := range e.Schema.Key {
			if e.b.Columns[c].States[row] != change.Present {
				head = e.keyHead
			}
		}
		w.buf = append(w.buf, head...)
		e.key(row)
		w.buf = append(w.buf, e.tail...)
		event.Key = w.buf[start:]
	}
	start := len(w.buf)
	err := e.value(op, before, after)
	event.Value, start = w.buf[start:], len(w.buf)
	w.buf = strconv.AppendInt(append(w.buf, e.id...), e.first+int64(row), 10)
	event.ID = w.buf[start:]
	e.events = append(e.events, event)
	return err
}

// key leaves it to value, which writes the same cells, to report one that does not fit.
func (e *Encoder) key(row int) {
	w := &e.w
	w.syntax("{")
	if _ = e.fields(row, e.Schema.Key); e.Shared {
		w.syntax(`,"` + tableField + `":`)
		w.string(e.Name)
	}
	w.syntax("}")
}

// keyAsJSON writes a key for a header, which Kafka Connect has as JSON whatever the converter.
func (e *Encoder) keyAsJSON(row int) []byte {
	if len(e.Schema.Key) == 0 {
		return nil
	}
	start := len(e.w.buf)
	e.w.avro = false
	e.key(row)
	e.w.avro = e.Format == Avro
	return e.w.buf[start:]
}

func (e *Encoder) fields(row int, columns []int) error {
	w := &e.w
	for i, c := range columns {
		v, column := &e.b.Columns[c], &e.columns[c]
		if i > 0 {
			w.syntax(",")
		}
		if w.syntax(column.label); w.present(v.States[row] == change.Present) {
			if err := column.write(w, v.Cell(row)); err != nil {
				return e.b.BadValue(row, c, err)
			}
		}
	}
	return nil
}

func (e *Encoder) image(row int) (err error) {
	if e.w.present(row != none) {
		e.w.syntax("{")
		err = e.fields(row, e.all)
		e.w.syntax("}")
	}
	return err
}

// flatOps holds the letter that flat JSON has for each of Debezium's.
var flatOps = [...]byte{'r': 'L', 'c': 'I', 'u': 'U', 'd': 'D', 't': 'T'}

func (e *Encoder) value(op byte, before, after int) (err error) {
	w := &e.w
	if e.Format == Flat {
		w.buf = append(append(append(w.buf, `{"_tr_op":"`...), flatOps[op], '"'), e.source...)
		if op != 't' && len(e.all) > 0 {
			w.syntax(",")
			err = e.fields(max(before, after), e.all)
		}
		w.syntax("}")
		return err
	}
	w.buf = append(w.buf, e.valueHead...)
	w.syntax(`{"before":`)
	if err := e.image(before); err != nil {
		return err
	}
	w.syntax(`,"after":`)
	err = e.image(after)
	w.buf = append(w.buf, e.source...)
	w.scratch = append(w.scratch[:0], op)
	w.text(w.scratch)
	w.buf = append(w.buf, e.times...)
	w.syntax("}")
	w.buf = append(w.buf, e.tail...)
	return err
}
