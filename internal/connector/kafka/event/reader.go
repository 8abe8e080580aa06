package event

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"math"
	"strconv"
)

// reader reads what a writer wrote, and no other JSON. Once it has failed, it has no data left.
type reader struct {
	avro   bool
	data   []byte
	failed bool
	// scratch holds the bytes that were last decoded from base64.
	scratch []byte
}

func (r *reader) require(ok bool) bool {
	if !ok {
		r.failed, r.data = true, nil
	}
	return ok
}

// accept consumes text if it comes next.
func (r *reader) accept(text string) bool {
	if len(r.data) < len(text) || string(r.data[:len(text)]) != text {
		return false
	}
	r.data = r.data[len(text):]
	return true
}

func (r *reader) syntax(text string) { r.require(r.avro || r.accept(text)) }

func (r *reader) take(n int64) []byte {
	if !r.require(n >= 0 && n <= int64(len(r.data))) {
		return nil
	}
	taken := r.data[:n]
	r.data = r.data[n:]
	return taken
}

// token returns a JSON value that holds no punctuation.
func (r *reader) token() []byte { return r.take(int64(bytes.IndexAny(r.data, ",]}"))) }

func (r *reader) present() bool {
	if r.avro {
		return r.long() != 0
	}
	return !r.accept("null") && !r.failed
}

func (r *reader) bool() byte {
	if r.accept("true") || r.accept("\x01") {
		return 1
	}
	r.require(r.accept("false") || r.accept("\x00"))
	return 0
}

func (r *reader) long() int64 {
	if r.avro {
		n, size := binary.Varint(r.data)
		if r.require(size > 0) {
			r.data = r.data[size:]
		}
		return n
	}
	n, err := strconv.ParseInt(string(r.token()), 10, 64)
	r.require(err == nil)
	return n
}

func (r *reader) float(dst []byte, width int) []byte {
	if r.avro {
		return append(dst, r.take(int64(width))...)
	}
	f, err := strconv.ParseFloat(string(bytes.Trim(r.token(), `"`)), 8*width)
	if r.require(err == nil); width == 4 {
		return binary.LittleEndian.AppendUint32(dst, math.Float32bits(float32(f)))
	}
	return binary.LittleEndian.AppendUint64(dst, math.Float64bits(f))
}

func (r *reader) text() []byte {
	if r.avro {
		return r.take(r.long())
	}
	quoted, end, escaped := r.data, 0, false
	for r.syntax(`"`); end < len(r.data) && r.data[end] != '"'; end++ {
		if r.data[end] == '\\' {
			end, escaped = end+1, true
		}
	}
	text := r.take(int64(end))
	if r.syntax(`"`); !escaped || r.failed {
		return text
	}
	var plain string
	r.require(json.Unmarshal(quoted[:end+2], &plain) == nil)
	return []byte(plain)
}

func (r *reader) bytes() []byte {
	data := r.text()
	if r.avro {
		return data
	}
	var err error
	r.scratch, err = base64.StdEncoding.AppendDecode(r.scratch[:0], data)
	r.require(err == nil)
	return r.scratch
}
