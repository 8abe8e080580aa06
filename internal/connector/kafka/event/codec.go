package event

import (
	"encoding/binary"

	"github.com/tailrace/tailrace/internal/change"
)

// codec is one type's form: its schema, and the ways from a cell and back.
type codec struct {
	node
	write func(w *writer, cell []byte) error
	read  func(r *reader, dst []byte) []byte
}

func (l Layout) codec(t change.Type) codec {
	flat, text := l.Format == Flat, node{Type: "string"}
	switch t.Kind {
	case change.Bool:
		return codec{node{Type: "boolean"},
			func(w *writer, cell []byte) error { w.bool(cell[0]); return nil },
			func(r *reader, dst []byte) []byte { return append(dst, r.bool()) }}
	case change.Int16, change.Int32, change.Int64:
		return integerCodec(node{Type: string(t.Kind)}, t.Width())
	case change.Float32, change.Float64:
		return codec{node{Type: map[int]string{4: "float", 8: "double"}[t.Width()]},
			func(w *writer, cell []byte) error { w.float(cell); return nil },
			func(r *reader, dst []byte) []byte { return r.float(dst, t.Width()) }}
	case change.Decimal:
		if flat || l.DecimalText {
			return decimalTextCodec(t)
		}
		return decimalCodec(t)
	case change.Numeric:
		if !flat && !l.DecimalText {
			return variableScaleCodec()
		}
	case change.Date, change.Timestamp, change.TimestampTZ:
		return timeCodec(t, flat)
	case change.UUID:
		if !flat {
			text = semantic("string", "io.debezium.data.Uuid")
		}
	case change.JSON:
		if !flat {
			text = semantic("string", "io.debezium.data.Json")
		}
	case change.Bytes:
		n := node{Type: "bytes"}
		if flat {
			n = node{Type: "string", Name: "base64"}
		}
		return codec{n,
			func(w *writer, cell []byte) error { w.bytes(cell); return nil },
			func(r *reader, dst []byte) []byte { return append(dst, r.bytes()...) }}
	case change.List:
		return listCodec(l.codec(*t.Elem))
	}
	return codec{text,
		func(w *writer, cell []byte) error { w.text(cell); return nil },
		func(r *reader, dst []byte) []byte { return append(dst, r.text()...) }}
}

func integerCodec(n node, width int) codec {
	return codec{n,
		func(w *writer, cell []byte) error { w.long(change.Int(cell)); return nil },
		func(r *reader, dst []byte) []byte { return appendInt(dst, r.long(), width) }}
}

func appendInt(dst []byte, n int64, width int) []byte {
	return binary.LittleEndian.AppendUint64(dst, uint64(n))[:len(dst)+width]
}

func listCodec(elem codec) codec {
	items := elem.node
	items.Optional = true
	write := func(w *writer, cell []byte) error {
		if w.avro && len(cell) > 0 {
			var count int64
			for range change.Elements(cell) {
				count++
			}
			w.long(count)
		}
		w.syntax("[")
		comma := ""
		for value, present := range change.Elements(cell) {
			w.syntax(comma)
			if comma = ","; w.present(present) {
				if err := elem.write(w, value); err != nil {
					return err
				}
			}
		}
		if w.syntax("]"); w.avro {
			w.long(0)
		}
		return nil
	}
	readElement := func(r *reader, dst []byte) []byte {
		if !r.present() {
			return change.AppendNullElement(dst)
		}
		start := len(dst)
		dst = elem.read(r, change.AppendElement(dst, nil))
		binary.LittleEndian.PutUint32(dst[start:], uint32(len(dst)-start-4))
		return dst
	}
	read := func(r *reader, dst []byte) []byte {
		if r.avro {
			for count := r.long(); count > 0 && !r.failed; {
				if dst, count = readElement(r, dst), count-1; count == 0 {
					count = r.long()
				}
			}
			return dst
		}
		for r.syntax("["); !r.accept("]") && !r.failed; r.accept(",") {
			dst = readElement(r, dst)
		}
		return dst
	}
	return codec{node{Type: "array", Items: &items}, write, read}
}
