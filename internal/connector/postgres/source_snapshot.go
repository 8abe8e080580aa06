package postgres

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// snapshot implements connector.Snapshot. One session holds the point in time
// and locks no table. Each chunk is read in a short transaction that imports it.
type snapshot struct {
	source  *source
	cut     change.Position
	name    string // under which the holder exports it
	readers *pgxpool.Pool
	close   func()

	environment *environment
	list        []connector.Table
	tables      map[uint32]described
}

const beginReading = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"

func (s *source) Snapshot(ctx context.Context, tables []change.Name, cut bool) (connector.Snapshot, error) {
	holder, err := pgx.ConnectConfig(ctx, withParams(s.config, catalogParams).ConnConfig)
	if err != nil {
		return nil, connectFault(err)
	}
	snap := &snapshot{source: s}
	release := func() {
		// The rollback makes the release prompt. Closing would do without it.
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		_, _ = holder.Exec(ctx, "ROLLBACK")
		_ = holder.Close(ctx)
	}
	if err := snap.open(ctx, holder, tables, cut); err != nil {
		release()
		return nil, err
	}
	// The server ends the holder of a frozen process, which holds back vacuum.
	alive, end := context.WithCancel(context.Background())
	stop := every(5*time.Second, func() { _ = holder.Ping(alive) })
	snap.close = sync.OnceFunc(func() {
		end()
		stop()
		snap.readers.Close()
		release()
	})
	return snap, nil
}

func (snap *snapshot) open(ctx context.Context, holder *pgx.Conn, tables []change.Name, cut bool) error {
	s, begin := snap.source, beginReading
	if cut {
		p, err := s.mark(ctx)
		if err != nil {
			return err
		}
		w, err := s.connectSender(ctx)
		if err != nil {
			return err
		}
		defer w.close(ctx)
		var exported string
		if p.at, exported, err = w.createSlot(ctx, w.temporarySlot()+" TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT"); err != nil {
			return err
		}
		p.quiet = p.at
		snap.cut, begin = p.position(), begin+"SET TRANSACTION SNAPSHOT "+literal(exported)
	}

	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	_, err := holder.Exec(ctx, begin)
	if err == nil {
		err = holder.QueryRow(ctx, "SELECT pg_export_snapshot()").Scan(&snap.name)
	}
	if err != nil {
		return fmt.Errorf("open a snapshot: %w", err)
	}
	var all []listed
	want := among(tables)
	if snap.environment, all, snap.tables, err = s.readCatalog(ctx, holder, want); err != nil {
		return err
	}
	for _, oid := range choose(all, want) {
		snap.list = append(snap.list, snap.tables[oid].Table)
	}
	config := withParams(s.config, map[string]string{"max_parallel_workers_per_gather": "0"})
	config.MaxConns = math.MaxInt16 // The caller sets the number of workers.
	snap.readers, err = pgxpool.NewWithConfig(ctx, config)
	return err
}

func (snap *snapshot) Cut() change.Position      { return snap.cut }
func (snap *snapshot) Tables() []connector.Table { return snap.list }

func (snap *snapshot) Close() error {
	snap.close()
	return nil
}

// table returns the table as of the snapshot.
func (snap *snapshot) table(s *change.Schema) (described, error) {
	t, ok := snap.tables[oidOf(s)]
	if !ok {
		return t, reload(s, "it was dropped")
	}
	return t, t.Fault
}

// chunk is a range of pages in one relation: the table, or a partition of it. In a
// partitioned table it is that range of every partition. An end of 0 is open.
type chunk struct {
	relation   uint32
	start, end int64
}

const (
	chunkFormat = "pages %d %d-%d"
	// A table is split only into chunks between these sizes.
	leastChunkBytes = 2 << 20
	mostChunkBytes  = 128 << 20
)

// extent is a row of sizesQuery.
type extent struct {
	Pages, Bytes int64
}

const sizesQuery = `
SELECT coalesce(pg_relation_size(t.oid), 0) / current_setting('block_size')::int,
  coalesce(pg_relation_size(t.oid), 0) + coalesce(pg_relation_size((SELECT reltoastrelid FROM pg_class WHERE oid = t.oid)), 0)
FROM unnest($1::oid[]) WITH ORDINALITY t (oid, place) ORDER BY place`

func (snap *snapshot) Split(ctx context.Context, s *change.Schema, workers int) ([]connector.Chunk, error) {
	t, err := snap.table(s)
	if err != nil {
		return nil, err
	}
	r := t.relation
	leaves := r.leaves()
	if slices.ContainsFunc(leaves, func(leaf *relation) bool { return leaf.File == 0 }) {
		return split(r.OID, 0, 1), nil // It has no pages, being a view or foreign.
	}
	var oids []uint32
	for _, leaf := range leaves {
		oids = append(oids, leaf.OID)
	}
	var extents []extent
	err = snap.source.ask(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		extents, err = collect[extent](ctx, conn, sizesQuery, oids)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("measure %s: %w", s.Name, err)
	}
	var whole extent
	for _, e := range extents {
		whole.Pages, whole.Bytes = max(whole.Pages, e.Pages), whole.Bytes+e.Bytes
	}
	count := chunkCount(whole.Bytes, int64(max(workers, 1)))
	// A grant on a table does not reach its partitions, except through the table.
	if count == 1 || slices.ContainsFunc(leaves, func(leaf *relation) bool { return snap.environment.unreadable(leaf) != nil }) {
		return split(r.OID, whole.Pages, count), nil
	}
	var chunks []connector.Chunk
	for i, e := range extents {
		chunks = append(chunks, split(oids[i], e.Pages, (e.Bytes*count+whole.Bytes-1)/whole.Bytes)...)
	}
	return chunks, nil
}

// chunkCount gives every worker as many chunks, where the table is large enough.
func chunkCount(bytes, workers int64) int64 {
	rounds := 1 + bytes/(mostChunkBytes*workers)
	return max(1, min(rounds*workers, bytes/leastChunkBytes))
}

func split(relation uint32, pages, count int64) []connector.Chunk {
	count = max(1, min(count, pages))
	var chunks []connector.Chunk
	for i := range count {
		end := pages * (i + 1) / count
		if i == count-1 {
			end = 0
		}
		chunks = append(chunks, connector.Chunk(fmt.Sprintf(chunkFormat, relation, pages*i/count, end)))
	}
	return chunks
}

func (snap *snapshot) Copy(ctx context.Context, s *change.Schema, name connector.Chunk, emit connector.Emit) error {
	t, err := snap.table(s)
	if err != nil {
		return err
	}
	var c chunk
	if _, err := fmt.Sscanf(string(name), chunkFormat, &c.relation, &c.start, &c.end); err != nil {
		return reload(s, "its load was begun by another release")
	}
	part := t.relation.find(c.relation)
	if part == nil {
		return reload(s, "a partition was detached or dropped")
	}
	var where string
	if c.start > 0 || c.end > 0 {
		where = fmt.Sprintf(" WHERE t.ctid >= '(%d,0)'", c.start)
	}
	if c.end > 0 {
		where += fmt.Sprintf(" AND t.ctid < '(%d,0)'", c.end)
	}
	return snap.read(ctx, t, s, part, where, emit)
}

// find returns r or the partition of it that has an OID, or nil.
func (r *relation) find(oid uint32) *relation {
	if r.OID == oid {
		return r
	}
	if i := slices.IndexFunc(r.Partitions, func(p *relation) bool { return p.OID == oid }); i >= 0 {
		return r.Partitions[i]
	}
	return nil
}
