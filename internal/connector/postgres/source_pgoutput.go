package postgres

import (
	"encoding/binary"
	"fmt"
)

// epoch is the start of the year 2000, from which the server counts, in Unix microseconds.
const epoch = 946_684_800_000_000

// message is one message of pgoutput's protocol version 1. Its slices are
// reused, and point into the data that was parsed.
type message struct {
	// kind is Begin, Commit, Relation, Insert, Update, Delete, Truncate,
	// Message, tYpe or Origin, by the capital letter.
	kind byte
	// at is the start of the commit record in a Begin, its end in a Commit, and the end of a Message.
	at   lsn
	time int64 // of the commit, in a Begin
	xid  uint32

	relation uint32
	old, new []cell // empty if not sent
	layout   *layout
	emptied  []uint32

	prefix  string
	content []byte
}

// cell is a value in a row.
type cell struct {
	kind byte
	data []byte
}

const (
	nullCell      = 'n'
	unchangedCell = 'u'
	textCell      = 't'
	binaryCell    = 'b'
)

func (c cell) hasValue() bool { return c.kind == textCell || c.kind == binaryCell }

// layout is a relation as the log describes it at one place.
type layout struct {
	oid          uint32
	fullIdentity bool
	columns      []logColumn
}

type logColumn struct {
	name     string
	identity bool
	oid      uint32
	typmod   int32
}

// witness returns that of a Begin's commit.
func (m *message) witness() witness { return witness{m.at + 1, m.time} }

// commitTime returns the time in a Begin message.
func commitTime(data []byte) (int64, bool) {
	if len(data) < 17 || data[0] != 'B' {
		return 0, false
	}
	return int64(binary.BigEndian.Uint64(data[9:])), true
}

func (m *message) parse(data []byte) error {
	f := fields{rest: data}
	switch m.kind = f.byte(); m.kind {
	case 'I', 'U', 'D':
		m.parseChange(&f)
	case 'B':
		m.at, m.time, m.xid = lsn(f.uint64()), int64(f.uint64()), f.uint32()
	case 'C':
		f.bytes(9)
		m.at = lsn(f.uint64())
	case 'R':
		m.layout = parseLayout(&f)
	case 'T':
		count := f.uint32()
		f.byte()
		for m.emptied = m.emptied[:0]; count > 0 && !f.short; count-- {
			m.emptied = append(m.emptied, f.uint32())
		}
	case 'M':
		f.byte()
		m.at, m.prefix = lsn(f.uint64()), f.string()
		m.content = f.bytes(int(f.uint32()))
	case 'Y', 'O':
	default:
		return fmt.Errorf("the server sent a replication message of the unknown kind %q", m.kind)
	}
	return f.err()
}

func (m *message) parseChange(f *fields) {
	m.relation, m.old, m.new = f.uint32(), m.old[:0], m.new[:0]
	tag := f.byte()
	if m.kind != 'I' && (tag == 'K' || tag == 'O') {
		if m.old = parseRow(f, m.old); m.kind == 'D' {
			return
		}
		tag = f.byte()
	}
	f.short = f.short || tag != 'N' || m.kind == 'D'
	m.new = parseRow(f, m.new)
}

func parseRow(f *fields, row []cell) []cell {
	count := f.uint16()
	rest := f.rest
	for ; count > 0 && len(rest) > 0; count-- {
		kind := rest[0]
		if kind == nullCell || kind == unchangedCell {
			row, rest = append(row, cell{kind: kind}), rest[1:]
			continue
		}
		if kind != binaryCell && kind != textCell || len(rest) < 5 {
			break
		}
		end := 5 + uint64(binary.BigEndian.Uint32(rest[1:]))
		if end > uint64(len(rest)) {
			break
		}
		row, rest = append(row, cell{kind, rest[5:end]}), rest[end:]
	}
	f.rest, f.short = rest, f.short || count > 0
	return row
}

func parseLayout(f *fields) *layout {
	l := &layout{oid: f.uint32()}
	f.string()
	f.string()
	l.fullIdentity = f.byte() == 'f'
	for count := f.uint16(); count > 0 && !f.short; count-- {
		l.columns = append(l.columns, logColumn{identity: f.byte()&1 != 0, name: f.string(), oid: f.uint32(), typmod: int32(f.uint32())})
	}
	return l
}
