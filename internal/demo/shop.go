// Package demo is a busy SQLite shop to mirror, and the check that its mirror is exact.
package demo

import (
	"context"
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"

	_ "modernc.org/sqlite" // Registers the driver.

	"github.com/tailrace/tailrace/internal/change"
)

// Shop is the demo's database.
type Shop struct {
	// File is the database, and Lake the folder for its mirror.
	File, Lake string
	db         *sql.DB
}

// applicationID, in a database's header, marks it as the demo's to write to.
const applicationID = 0x54524453

const schema = `
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT NOT NULL, city TEXT, orders INTEGER NOT NULL DEFAULT 0);
CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT NOT NULL, price_cents INTEGER NOT NULL, weight_kg REAL, stock INTEGER NOT NULL);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER NOT NULL, status TEXT NOT NULL, placed_at TEXT NOT NULL, note TEXT);
CREATE TABLE order_lines (order_id INTEGER NOT NULL, line INTEGER NOT NULL, product_id INTEGER NOT NULL, quantity INTEGER NOT NULL,
	PRIMARY KEY (order_id, line));

CREATE TEMP TABLE numbers AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000) SELECT i FROM n;
INSERT INTO customers (id, name, city)
	SELECT i, 'Customer ' || i, '["Utrecht", "Zürich", "São Paulo", "東京", "Nairobi", null]' ->> (i % 6) FROM numbers WHERE i <= 5000;
INSERT INTO products SELECT i, 'Product ' || i, 199 + i * 37 % 20000, i % 70 / 7.0, 10000 FROM numbers WHERE i <= 500;
INSERT INTO orders SELECT i, 1 + i * 7 % 5000, 'placed', datetime('now', (i - 20000) || ' minutes'), NULL FROM numbers;
INSERT INTO order_lines SELECT o.i, l.i, 1 + o.i * l.i % 500, 1 + o.i % 4
	FROM numbers o, (SELECT 1 AS i UNION SELECT 2 UNION SELECT 3) l WHERE l.i <= 1 + o.i % 3;
UPDATE customers SET orders = 4;
DROP TABLE numbers;
`

// tables names the shop's tables.
var tables = []string{"customers", "order_lines", "orders", "products"}

// Open fills a new shop in dir, or opens the one that an earlier demo left. It
// refuses to touch files that are not the demo's.
func Open(ctx context.Context, dir string) (*Shop, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	s := &Shop{File: filepath.Join(dir, "shop.db"), Lake: filepath.Join(dir, "lake")}
	if err := s.claim(); err != nil {
		return nil, err
	}
	address := url.URL{Scheme: "file", Path: filepath.ToSlash(s.File), RawQuery: "_txlock=immediate&_pragma=busy_timeout(30000)&_pragma=synchronous(NORMAL)"}
	if s.db, err = sql.Open("sqlite", address.String()); err != nil {
		return nil, err
	}
	s.db.SetMaxOpenConns(1)
	// An interrupted fill would leave a file that is neither empty nor whole.
	if err := s.fill(context.WithoutCancel(ctx)); err != nil {
		return nil, errors.Join(fmt.Errorf("filling %s: %w", s.File, err), s.Close())
	}
	return s, nil
}

// claim reads the header itself, because opening a stranger's database may change it.
func (s *Shop) claim() error {
	taken := func(path string) error {
		return change.Faultf(change.Usage, "%s exists, and is not part of a demo", path).WithFix("choose another folder with --dir, or move it away")
	}
	f, err := os.Open(s.File)
	if err == nil {
		defer f.Close()
		var header [72]byte
		if _, err := io.ReadFull(f, header[:]); err != nil || binary.BigEndian.Uint32(header[68:]) != applicationID {
			return taken(s.File)
		}
		return nil
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, path := range []string{s.File, s.File + "-wal", s.File + "-shm", s.File + "-journal", s.Lake} {
		if _, err := os.Lstat(path); err == nil {
			return taken(path)
		}
	}
	return os.MkdirAll(filepath.Dir(s.File), 0o750)
}

func (s *Shop) fill(ctx context.Context) error {
	// The mark is set before WAL mode, so that it is in the main file at once.
	if _, err := s.db.ExecContext(ctx, fmt.Sprintf("PRAGMA application_id = %d; PRAGMA journal_mode = WAL", applicationID)); err != nil {
		return err
	}
	return s.transact(ctx, func(tx *sql.Tx) error {
		var filled bool
		err := tx.QueryRowContext(ctx, "SELECT count(*) > 0 FROM sqlite_schema").Scan(&filled)
		if err == nil && !filled {
			_, err = tx.ExecContext(ctx, schema)
		}
		return err
	})
}

func (s *Shop) transact(ctx context.Context, work func(*sql.Tx) error) error {
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if err := work(tx); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}

// Close closes the database.
func (s *Shop) Close() error { return s.db.Close() }
