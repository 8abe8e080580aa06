package mysql

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	driver "github.com/go-sql-driver/mysql"
	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/relational"
)

// database implements relational.Database.
type database struct {
	pool *sql.DB
	name string
	// mark, with a connection's ID, names the lock that it holds in a transaction of the pipeline. A later run finds it by that.
	mark string
	// server is set by the first session.
	server atomic.Pointer[server]
}

type server struct {
	// collation compares bytes, and does not ignore trailing spaces.
	collation string
	maxPacket int
}

// pinned overrides whatever the server or the URL sets.
var pinned = map[string]string{
	"sql_mode":  "'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION'",
	"time_zone": "'+00:00'", "autocommit": "1", "completion_type": "0", "sql_safe_updates": "0", "sql_select_limit": "18446744073709551615",
	// The source has checked the keys, and sends what their actions did.
	"foreign_key_checks": "0", "unique_checks": "1",
	"lock_wait_timeout": "30", "innodb_lock_wait_timeout": "30", "wait_timeout": "900", "net_write_timeout": "900",
}

func openTarget(_ context.Context, c connector.Config) (connector.Target, error) {
	config, err := parseURL(c.URL)
	if err != nil {
		return nil, err
	}
	if config.Params == nil {
		config.Params = map[string]string{}
	}
	maps.Copy(config.Params, pinned)
	config.MultiStatements, config.ClientFoundRows, config.ParseTime, config.MaxAllowedPacket = true, true, false, 1<<30
	if err := config.Apply(driver.Charset("utf8mb4", "utf8mb4_bin")); err != nil {
		return nil, err
	}
	dialer, err := driver.NewConnector(config)
	if err != nil {
		return nil, change.Faultf(change.Usage, "the MySQL URL has a wrong parameter: %w", err).WithFix("correct the parameter")
	}
	d := &database{pool: sql.OpenDB(dialer), name: config.DBName, mark: fmt.Sprintf("tailrace.%x.", xxh3.HashString(c.Pipeline+"/"+config.DBName))}
	d.pool.SetMaxIdleConns(16)
	d.pool.SetConnMaxIdleTime(5 * time.Minute)
	return relational.NewTarget(d, c), nil
}

const (
	scratch     = "_tailrace_scratch"
	dropScratch = "DROP TEMPORARY TABLE IF EXISTS " + scratch
	begin       = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; START TRANSACTION;"
	// markPrefix starts the mark in a table's comment, which goes when the table is dropped.
	markPrefix = "tailrace:"
	identity   = "SUBSTRING(table_comment, LOCATE('" + markPrefix + "', table_comment), 35)"
)

// named is the condition that a row of the information schema is about a table.
func named(p relational.Place) string {
	return "table_schema = DATABASE() AND table_name = " + literal(p.Table)
}

func (d *database) Syntax() *relational.Syntax {
	return &relational.Syntax{
		Quote: quote, Literal: literal, Legal: legalName, Fold: strings.ToLower,
		ShortText: "VARCHAR(64)", LongText: "LONGTEXT", Options: " ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin",
		Begin:    []string{begin + "DO GET_LOCK(CONCAT('" + d.mark + "', CONNECTION_ID()), 0)"},
		ForShare: " LOCK IN SHARE MODE", Scratch: scratch, DropScratch: dropScratch, DDLCommits: true,
		Identity: func(p relational.Place) string {
			return "(SELECT " + identity + " FROM information_schema.tables WHERE " + named(p) + " LIMIT 1)"
		},
	}
}

// legalName keeps to 64 characters of the basic plane, and to what a file's name can hold, where most signs take five bytes.
func legalName(name string) string {
	var legal []rune
	size := 0
	for _, r := range name {
		if size++; r != '_' && (r < '0' || r > '9') && (r|0x20 < 'a' || r|0x20 > 'z') {
			size += 4
		}
		if r != 0 && r <= 0xffff && len(legal) < 64 && size <= 250 {
			legal = append(legal, r)
		}
	}
	if name = strings.TrimRight(string(legal), " \t\n\v\f\r"); name == "" {
		return "_"
	}
	return name
}

func (d *database) Open(ctx context.Context, _ bool) (relational.Session, error) {
	conn, err := d.pool.Conn(ctx)
	if err != nil {
		return nil, connectFault(err)
	}
	if d.server.Load() == nil {
		var found server
		err := conn.QueryRowContext(ctx, "SELECT coalesce(min(collation_name), ''), @@max_allowed_packet FROM information_schema.collations"+
			" WHERE collation_name IN ('utf8mb4_0900_bin', 'utf8mb4_nopad_bin')").Scan(&found.collation, &found.maxPacket)
		if err == nil && found.collation == "" {
			err = change.Faultf(change.StopJob, "the server has no collation that compares text by its bytes").WithFix("upgrade it to MySQL 8.0.17 or MariaDB 10.5")
		}
		if err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		d.server.Store(&found)
	}
	return &session{conn: conn, maxPacket: d.server.Load().maxPacket}, nil
}

func (d *database) Close() error { return d.pool.Close() }

func (*database) Trouble(err error) relational.Trouble {
	e, ok := errors.AsType[*driver.MySQLError](err)
	if !ok {
		if errors.Is(err, errTooLarge) {
			return relational.BadData
		}
		return relational.Passing
	}
	switch class := string(e.SQLState[:2]); {
	case e.Number == 1062, e.Number == 1586:
		return relational.Duplicate
	case e.Number == 1146, e.Number == 1054:
		return relational.Missing
	case e.Number == 1050, e.Number == 1060, e.Number == 1061, e.Number == 1226, e.Number == 1305: // a race, a quota, or a transaction that is gone
		return relational.Passing
	case class == "22", slices.Contains([]uint16{1048, 1265, 1366}, e.Number):
		return relational.BadData
	case class == "23", class == "42", class == "45", class == "0A", slices.Contains(refusals, e.Number):
		return relational.Refused
	}
	return relational.Passing
}

// refusals are the errors with no class of their own that come from a rule or a limit.
var refusals = []uint16{1005, 1025, 1117, 1364, 1553, 1665, 1709, 1828, 1829, 1832, 1833, 3750, 3780, 3819, 3959}

func (d *database) Evict(ctx context.Context, s relational.Session) error {
	var kills []string
	err := s.Query(ctx, "SELECT CONCAT('KILL ', id) FROM information_schema.processlist WHERE id <> CONNECTION_ID() AND IS_USED_LOCK(CONCAT('"+d.mark+"', id)) = id", nil,
		func(row []relational.Value) error {
			kills = append(kills, string(row[0].Bytes))
			return nil
		})
	for _, kill := range kills {
		// One may have ended by itself. One of another user keeps its locks until it times out.
		if failed := s.Query(ctx, kill, nil, nil); codeOf(failed) == 0 {
			err = errors.Join(err, failed)
		}
	}
	return err
}

// Rights has the server prepare statements, which checks the rights and runs nothing.
func (d *database) Rights(ctx context.Context, s relational.Session, _ []relational.Place) ([]*change.Fault, error) {
	const probe = "_tailrace_probe"
	var lacking []string
	for _, right := range [][2]string{
		{"CREATE", "CREATE TABLE " + probe + " (a INT PRIMARY KEY)"}, {"CREATE TEMPORARY TABLES", "CREATE TEMPORARY TABLE " + probe + " (a INT PRIMARY KEY)"},
		{"SELECT", "SELECT 1 FROM " + probe}, {"INSERT", "INSERT INTO " + probe + " VALUES (1)"},
		{"UPDATE", "UPDATE " + probe + " SET a = 1"}, {"DELETE", "DELETE FROM " + probe},
	} {
		statement, err := s.(*session).conn.PrepareContext(ctx, right[1])
		if err == nil {
			err = statement.Close()
		}
		if code := codeOf(err); code == 1142 || code == 1044 {
			lacking = append(lacking, right[0])
		} else if code == 0 && err != nil {
			return nil, err
		}
	}
	var user string
	if err := s.(*session).conn.QueryRowContext(ctx, "SELECT CURRENT_USER()").Scan(&user); err != nil || lacking == nil {
		return nil, err
	}
	at := strings.LastIndex(user, "@")
	return []*change.Fault{change.Faultf(change.StopJob, "the user lacks %s in the target", strings.Join(lacking, ", ")).
		WithFix("GRANT SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, INDEX, DROP, CREATE TEMPORARY TABLES ON %s.* TO %s@%s;", quote(d.name), literal(user[:at]), literal(user[at+1:]))}, nil
}

func (*database) Prepare(context.Context, *change.Schema, relational.Place) error { return nil }

func (*database) IsSource(*change.Schema, *relational.Table) bool { return false }

func integer(v relational.Value) int {
	n, _ := strconv.Atoi(string(v.Bytes)) // NULL is 0.
	return n
}
