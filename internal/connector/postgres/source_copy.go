package postgres

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/postgres/codec"
)

// read emits the rows of part, a table or its partition, that a clause over the alias t selects.
func (snap *snapshot) read(ctx context.Context, t described, s *change.Schema, part *relation, clause string, emit connector.Emit) error {
	pooled, err := snap.readers.Acquire(ctx)
	if err != nil {
		return connectFault(err)
	}
	defer pooled.Release()
	conn := pooled.Conn()
	if err := snap.lock(ctx, conn, t, s, part); err != nil {
		_ = conn.Close(ctx)
		return err
	}

	list, decoders := selectList(s, t.types)
	var settings string
	if clause != "" {
		settings = "SET LOCAL enable_seqscan = off;" // Old statistics must not turn each chunk into a whole scan.
	}
	if unencoded(conn) {
		settings += "SET LOCAL " + rawEncoding
		for i, c := range s.Columns {
			decoders[i] = validating(decoders[i], c.Type)
		}
	}
	// With the rollback in the same query, a slow emit of the last rows holds no lock.
	sql := fmt.Sprintf("%sCOPY (SELECT %s FROM %s t%s) TO STDOUT (FORMAT binary); ROLLBACK", settings, list, part.from(), clause)
	rows := &copyRows{batch: batches.Get().(*change.Batch), decoders: decoders, emit: emit}
	defer batches.Put(rows.batch)
	rows.batch.Reshape(s)
	if err := snap.copy(ctx, conn, sql, rows); err != nil {
		abort, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
		defer cancel()
		// A query that sends nothing would not notice that the connection has closed.
		_ = conn.PgConn().CancelRequest(abort)
		_ = conn.Close(abort)
		return err
	}
	// The driver has not seen the transaction end, and the pool would discard the connection.
	bounded, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := conn.Ping(bounded); err != nil {
		return err
	}
	return rows.flush()
}

var batches = sync.Pool{New: func() any { return new(change.Batch) }}

// lock begins a transaction at the snapshot, and makes sure that it sees the rows of that time.
// Queries go by the present catalog, and a rewritten table looks empty to an earlier snapshot.
func (snap *snapshot) lock(ctx context.Context, conn *pgx.Conn, t described, s *change.Schema, part *relation) error {
	bounded, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if _, err := conn.Exec(bounded, beginReading+"SET TRANSACTION SNAPSHOT "+literal(snap.name)); err != nil {
		return fmt.Errorf("join the snapshot: %w", err)
	}
	_, locking := conn.Exec(bounded, "SELECT FROM "+part.from()+" LIMIT 0")
	var tables map[uint32]described
	err := snap.source.ask(ctx, func(ctx context.Context, current *pgx.Conn) (err error) {
		tables, err = snap.environment.describe(ctx, current, []uint32{t.relation.OID})
		return err
	})
	if err != nil {
		return err
	}
	now, exists := tables[t.relation.OID]
	if !exists {
		return reload(s, "it was dropped")
	}
	a, b, why := compare(s, now.Schema)
	if why != "" {
		return reload(s, why)
	}
	if named := now.relation.find(part.OID); a.File != b.File || named == nil || named.name() != part.name() {
		return reload(s, "it was rewritten, truncated or renamed after the snapshot")
	}
	if locking != nil || part.Kind != "v" {
		return readFault(s, locking)
	}
	var rewritten bool
	err = conn.QueryRow(bounded, `SELECT EXISTS (SELECT FROM pg_locks l JOIN pg_class c ON c.oid = l.relation WHERE l.pid = pg_backend_pid()
		AND c.relkind IN ('r', 'm') AND c.relfilenode NOT IN (0, pg_relation_filenode(c.oid)))`).Scan(&rewritten)
	if rewritten {
		return reload(s, "a table beneath it was rewritten or truncated after the snapshot")
	}
	return err
}

// passingClasses are the classes of error code that say nothing about the table:
// connection, transaction state, rollback, resources, locks, and an operator's or the system's doing.
var passingClasses = []string{"08", "25", "40", "53", "55P03", "57", "58", "72"}

// readFault classes an error from a query of a table.
func readFault(s *change.Schema, err error) error {
	if err == nil {
		return nil
	}
	fault, code := change.Faultf(change.Passing, "read %s: %w", s.Name, err), codeOf(err)
	if code != "" && !slices.ContainsFunc(passingClasses, func(class string) bool { return strings.HasPrefix(code, class) }) {
		fault.Class = change.StopTable
		return fault.WithFix("make `SELECT * FROM %s` work for this role with row_security off, or leave the table out", quote(s.Name.Schema, s.Name.Table))
	}
	return fault
}

// selectList asks for each column in binary where we can decode that, and otherwise as its
// output function prints it, which is what the log has and not always what a cast gives.
func selectList(s *change.Schema, types *codec.Types) (string, []codec.Decoder) {
	var list []string
	var decoders []codec.Decoder
	for i, c := range stampOf(s).Columns {
		name, to := "t."+quote(s.Columns[i].Name), s.Columns[i].Type
		decode, ok := types.Binary(c.Type, to)
		if !ok {
			name, decode = fmt.Sprintf("CASE WHEN num_nulls(%s) = 0 THEN format('%%s', %[1]s) END", name), types.Text(c.Type, to)
		}
		list, decoders = append(list, name), append(decoders, decode)
	}
	return strings.Join(list, ", "), decoders
}

// copy runs a COPY, and leaves the connection usable only if it succeeds.
func (snap *snapshot) copy(ctx context.Context, conn *pgx.Conn, sql string, rows *copyRows) error {
	in, err := openWire(ctx, conn.PgConn(), sql)
	if err != nil {
		return err
	}
	defer in.release()
	for {
		kind, body, err := in.next()
		switch {
		case err != nil:
			return readFault(rows.batch.Schema, err)
		case kind == 'd':
			err = rows.add(body)
		case kind == 'Z':
			return nil
		case kind == 0:
			err = snap.await(ctx, in, conn.PgConn().PID())
		}
		if err != nil {
			return err
		}
	}
}

// await reads on. A query may rightly send nothing for long, so after a silence it asks the server.
func (snap *snapshot) await(ctx context.Context, in *wire, pid uint32) error {
	for heard := time.Now(); ctx.Err() == nil; {
		busy := true
		if time.Since(heard) > patience {
			if err := snap.source.askRow(ctx, "SELECT "+isBusy, []any{pid}, &busy); err != nil {
				return err
			}
			heard = time.Now()
		}
		if n, err := in.fill(100 * time.Millisecond); n > 0 || err != nil {
			return err
		}
		if !busy {
			return errSilent
		}
	}
	return ctx.Err()
}

// copyRows decodes the binary COPY format. The server sends one row in each message.
type copyRows struct {
	batch    *change.Batch
	decoders []codec.Decoder
	emit     connector.Emit
	started  bool
	// unmeasured is the bytes that have arrived since the batch's size was last taken.
	unmeasured int
}

const copyHeader = "PGCOPY\n\xff\r\n\x00" + "\x00\x00\x00\x00" + "\x00\x00\x00\x00"

func (c *copyRows) add(data []byte) error {
	if !c.started {
		if data, c.started = bytes.CutPrefix(data, []byte(copyHeader)); !c.started {
			return errMalformed
		}
	}
	if string(data) == "\xff\xff" {
		return nil
	}
	if len(data) < 2 || int(binary.BigEndian.Uint16(data)) != len(c.decoders) {
		return errMalformed
	}
	var bad badCell
	b, rest := c.batch, data[2:]
	for i, decode := range c.decoders {
		if len(rest) < 4 {
			return errMalformed
		}
		size := int(int32(binary.BigEndian.Uint32(rest)))
		switch rest = rest[4:]; {
		case size == -1:
			b.Columns[i].AppendEmpty(change.Null)
		case size < 0 || size > len(rest):
			return errMalformed
		default:
			bad.decode(&b.Columns[i], i, decode, rest[:size])
			rest = rest[size:]
		}
	}
	b.Ops = append(b.Ops, change.Insert)
	if len(rest) > 0 {
		return errMalformed
	}
	if bad.err != nil {
		return bad.fault(b)
	}
	if c.unmeasured += len(data); c.unmeasured > connector.BatchBytes/32 {
		if c.unmeasured = 0; b.Size() >= connector.BatchBytes {
			return c.flush()
		}
	}
	return nil
}

func (c *copyRows) flush() error {
	if c.batch.Len() == 0 {
		return nil
	}
	defer c.batch.Truncate(0)
	return c.emit(c.batch)
}
