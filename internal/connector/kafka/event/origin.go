package event

import (
	"strconv"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
)

// setOrigin writes what comes between the images and the op.
func (e *Encoder) setOrigin(o change.Origin) {
	place := e.load
	if place == "" {
		place = o.At.At
	}
	e.id = append(append(append(append(e.id[:0], e.Name...), ':'), place...), ':')
	e.first = o.Ordinal - int64(o.Row)
	if o.Time.IsZero() {
		o.Time = e.now
	}
	w := &e.w
	w.buf = e.source[:0]
	if e.Format == Flat {
		w.syntax(`,"_tr_time":`)
		w.scratch = appendISO(w.scratch[:0], change.TimestampTZ, o.Time.UnixMicro())
		w.text(w.scratch)
	} else {
		e.sourceBlock(o.Txn)
	}
	e.source = w.buf
}

func (e *Encoder) sourceBlock(txn change.Txn) {
	w := &e.w
	text := func(label, value string) {
		w.syntax(label)
		w.string(value)
	}
	long := func(label string, n int64, is bool) {
		w.syntax(label)
		w.optionalLong(n, is)
	}
	text(`,"source":{"version":`, "tailrace")
	text(`,"connector":`, e.connector())
	text(`,"name":`, e.prefix)
	w.syntax(`,"ts_ms":`)
	w.long(txn.Time.UnixMilli())
	w.syntax(`,"snapshot":`)
	w.present(true)
	w.string(strconv.FormatBool(e.load != ""))
	text(`,"db":`, e.Database)
	lsn, hasLSN := parseLSN(txn.At.At)
	if w.syntax(`,"sequence":`); w.present(hasLSN) {
		w.scratch = append(strconv.AppendInt(append(w.scratch[:0], `[null,"`...), lsn, 10), `"]`...)
		w.text(w.scratch)
	}
	long(`,"ts_us":`, txn.Time.UnixMicro(), true)
	long(`,"ts_ns":`, txn.Time.UnixMicro()*1000, true)
	text(`,"schema":`, e.Schema.Name.Schema)
	text(`,"table":`, e.Schema.Name.Table)
	id, hasID := parseNumber(txn.ID, 10)
	long(`,"txId":`, id, hasID)
	long(`,"lsn":`, lsn, hasLSN)
	long(`,"xmin":`, 0, false)
	w.syntax("}")
	long(`,"transaction":`, 0, false)
	w.syntax(`,"op":`)
}

// parseLSN reads a position in PostgreSQL's form.
func parseLSN(position string) (int64, bool) {
	high, low, found := strings.Cut(position, "/")
	if !found {
		return 0, false
	}
	h, okHigh := parseNumber(high, 16)
	l, okLow := parseNumber(low, 16)
	return h<<32 | l, okHigh && okLow
}

func parseNumber(text string, base int) (int64, bool) {
	if text == "" { // an error would cost an allocation
		return 0, false
	}
	n, err := strconv.ParseInt(text, base, 64)
	return n, err == nil
}
