package postgres

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

const (
	wireBuffer = 512 << 10
	// shortRead is the size below which a read is taken to have emptied the socket.
	shortRead = wireBuffer / 4
)

var errMalformed = errors.New("the server sent a malformed message")

// socket reads in large pieces beneath TLS, which by itself asks for a record at a time.
type socket struct {
	net.Conn
	mu     sync.Mutex
	reader *bufio.Reader
}

func newSocket(conn net.Conn) *socket {
	return &socket{Conn: conn, reader: bufio.NewReaderSize(conn, wireBuffer/2)}
}

func (s *socket) Read(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reader.Read(p)
}

// wire takes a connection over from the driver for one bulk command, and hands
// out the server's messages as slices of one large buffer.
type wire struct {
	conn       net.Conn
	socket     *socket
	buf        []byte
	start, end int // of the bytes not handed out yet
}

var wireBuffers = sync.Pool{New: func() any { return new([wireBuffer]byte) }}

// openWire sends a query. The driver can use the connection again only after
// the wire has read ReadyForQuery.
func openWire(ctx context.Context, conn *pgconn.PgConn, sql string) (*wire, error) {
	if err := conn.SyncConn(ctx); err != nil {
		return nil, err
	}
	w := &wire{conn: conn.Conn(), buf: wireBuffers.Get().(*[wireBuffer]byte)[:]}
	inner := w.conn
	if secure, ok := inner.(*tls.Conn); ok {
		inner = secure.NetConn()
	}
	w.socket = inner.(*socket)
	return w, w.send(&pgproto3.Query{String: sql})
}

// release ends the wire's use of the connection and of its buffer.
func (w *wire) release() {
	_ = w.conn.SetDeadline(time.Time{}) // It fails only on a closed connection.
	if len(w.buf) == wireBuffer {
		wireBuffers.Put((*[wireBuffer]byte)(w.buf))
	}
	w.buf = nil
}

// send may be called beside the methods that read.
func (w *wire) send(messages ...pgproto3.FrontendMessage) (err error) {
	var out []byte
	for _, m := range messages {
		if out, err = m.Encode(out); err != nil {
			return err
		}
	}
	if err = w.conn.SetWriteDeadline(time.Now().Add(patience)); err == nil {
		_, err = w.conn.Write(out)
	}
	return err
}

// next returns a message that has arrived whole, or the kind 0 if none has.
// The body is valid until fill is called. An ErrorResponse is returned as an error.
func (w *wire) next() (kind byte, body []byte, err error) {
	rest := w.buf[w.start:w.end]
	if len(rest) < 5 {
		return 0, nil, nil
	}
	size := int(int32(binary.BigEndian.Uint32(rest[1:])))
	if size < 4 || rest[0] == 0 {
		return 0, nil, errMalformed
	}
	if size >= len(rest) {
		return 0, nil, nil
	}
	w.start += 1 + size
	if kind, body = rest[0], rest[5:1+size]; kind != 'E' {
		return kind, body, nil
	}
	var response pgproto3.ErrorResponse
	if err := response.Decode(body); err != nil {
		return 0, nil, errMalformed
	}
	return 0, nil, pgconn.ErrorResponseToPgError(&response)
}

// fill reads what is ready, and returns 0 if nothing arrives within wait.
func (w *wire) fill(wait time.Duration) (int, error) {
	w.makeRoom()
	err := w.conn.SetReadDeadline(time.Now().Add(wait))
	before := w.end
	for more := true; more && err == nil; more = w.end < len(w.buf) && w.socket.reader.Buffered() > 0 {
		var n int
		n, err = w.conn.Read(w.buf[w.end:])
		w.end += n
	}
	// What did arrive may be the server's reason for hanging up. The next read fails again.
	if w.end > before || errors.Is(err, os.ErrDeadlineExceeded) {
		err = nil
	}
	return w.end - before, err
}

// makeRoom moves a partial message to the front of a buffer that suits its size.
func (w *wire) makeRoom() {
	rest := w.buf[w.start:w.end]
	switch {
	case len(rest) == len(w.buf):
		w.buf = make([]byte, 1+int(binary.BigEndian.Uint32(rest[1:])))
	case w.start == 0:
		return
	case len(w.buf) > wireBuffer && len(rest) < wireBuffer:
		w.buf = make([]byte, wireBuffer)
	}
	w.start, w.end = 0, copy(w.buf, rest)
}

// fields reads the parts of a message. Past the end it gives zeros and sets short.
type fields struct {
	rest  []byte
	short bool
}

func (f *fields) bytes(n int) []byte {
	if n < 0 || n > len(f.rest) {
		f.rest, f.short = nil, true
		return nil
	}
	b := f.rest[:n]
	f.rest = f.rest[n:]
	return b
}

var zeros [8]byte

func (f *fields) fixed(n int) []byte {
	if b := f.bytes(n); b != nil {
		return b
	}
	return zeros[:]
}

func (f *fields) byte() byte     { return f.fixed(1)[0] }
func (f *fields) uint16() uint16 { return binary.BigEndian.Uint16(f.fixed(2)) }
func (f *fields) uint32() uint32 { return binary.BigEndian.Uint32(f.fixed(4)) }
func (f *fields) uint64() uint64 { return binary.BigEndian.Uint64(f.fixed(8)) }

func (f *fields) string() string {
	s := string(f.bytes(bytes.IndexByte(f.rest, 0)))
	f.byte()
	return s
}

// err reports whether the message ended too soon.
func (f *fields) err() error {
	if f.short {
		return errMalformed
	}
	return nil
}
