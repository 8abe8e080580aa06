package lab

import (
	"context"
	"database/sql"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
)

// Flavors are the servers that the tests of MySQL run on.
var Flavors = []string{"mysql", "mariadb"}

// MySQL is a MySQL or MariaDB server on 127.0.0.1, whose user root has no password.
type MySQL struct {
	Port int

	databases atomic.Int64
}

// StartMySQL starts a server that lasts as long as the test. Each setting is "name=value".
func StartMySQL(t testing.TB, flavor string, settings ...string) *MySQL {
	t.Helper()
	return newMySQL(t, flavor, settings, t.Cleanup)
}

var sharedMySQL = map[string]*MySQL{}

// SharedMySQL returns the test binary's one server of that flavor. Keep to a database from NewDatabase. It needs Main.
func SharedMySQL(t testing.TB, flavor string) *MySQL {
	t.Helper()
	requireMain(t)
	shared.Lock()
	defer shared.Unlock()
	if sharedMySQL[flavor] == nil {
		sharedMySQL[flavor] = newMySQL(t, flavor, nil, func(release func()) { shared.releases = append(shared.releases, release) })
	}
	return sharedMySQL[flavor]
}

func newMySQL(t testing.TB, flavor string, settings []string, cleanup func(func())) *MySQL {
	t.Helper()
	var server string
	if flavor == "mysql" {
		server = Program(t, flavor, "mysqld")
	} else {
		server = firstInstalled(t, flavor, "/usr/sbin/mariadbd")
	}
	dir, err := os.MkdirTemp("", "tailrace-"+flavor+"-")
	must(t, err)
	var process *Process
	cleanup(func() {
		if process != nil {
			process.Stop(syscall.SIGKILL)
		}
		_ = os.RemoveAll(dir)
	})
	common := []string{"--no-defaults", "--datadir=" + filepath.Join(dir, "data"), "--tmpdir=" + dir, "--innodb-flush-log-at-trx-commit=0", "--innodb-doublewrite=0"}
	if os.Geteuid() == 0 {
		common = append(common, "--user=root")
	}
	settings = append([]string{"bind-address=127.0.0.1", "socket=" + filepath.Join(dir, "socket"), "server-id=1", "sync-binlog=0",
		"binlog-row-metadata=FULL", "performance-schema=OFF", "skip-name-resolve"}, settings...)
	if flavor == "mysql" {
		common = append(common, "--innodb-flush-method=nosync")
		output(t, exec.Command(server, append(common, "--initialize-insecure")...))
		must(t, os.WriteFile(filepath.Join(dir, "init.sql"), []byte("CREATE USER IF NOT EXISTS root@'127.0.0.1';\nGRANT ALL ON *.* TO root@'127.0.0.1' WITH GRANT OPTION;\n"), 0o600))
		settings = append([]string{"mysqlx=OFF", "gtid-mode=ON", "enforce-gtid-consistency=ON", "init-file=" + filepath.Join(dir, "init.sql")}, settings...)
	} else {
		common = append(common, "--debug-no-sync", "--innodb-log-file-size=16M")
		output(t, exec.Command("/usr/bin/mariadb-install-db", append(common, "--auth-root-authentication-method=normal", "--skip-test-db")...))
		settings = append([]string{"log-bin=binlog", "binlog-format=ROW"}, settings...)
	}
	m, logPath := &MySQL{Port: freePort(t)}, filepath.Join(dir, "server.log")
	for _, setting := range append(settings, fmt.Sprint("port=", m.Port), "log-error="+logPath) {
		common = append(common, "--"+setting)
	}
	process = StartProcess(t, exec.Command(server, common...))
	for deadline := time.Now().Add(patience); !process.Exited() && time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		// The server's own word: a connection might reach a stranger on the port.
		if text, _ := os.ReadFile(logPath); strings.Contains(string(text), "ready for connections") {
			return m
		}
	}
	text, _ := os.ReadFile(logPath)
	t.Fatalf("%s did not start:\n%s", flavor, text)
	return nil
}

// URL returns the address of a database for a user.
func (m *MySQL) URL(user, database string) string {
	return fmt.Sprintf("mysql://%s@127.0.0.1:%d/%s", user, m.Port, database)
}

// NewDatabase creates a database, which lasts as long as the server, and returns root's URL for it.
func (m *MySQL) NewDatabase(t testing.TB) string {
	t.Helper()
	name := fmt.Sprint("test", m.databases.Add(1))
	QueryMySQL(t, m.URL("root", ""), "CREATE DATABASE "+name)
	return m.URL("root", name)
}

// QueryMySQL runs one or more statements on a new connection, and returns their rows as Query does.
func QueryMySQL(t testing.TB, address, statements string) []string {
	t.Helper()
	u, err := url.Parse(address)
	must(t, err)
	config := mysql.NewConfig()
	config.User, config.Addr, config.DBName, config.MultiStatements = u.User.Username(), u.Host, strings.TrimPrefix(u.Path, "/"), true
	connector, err := mysql.NewConnector(config)
	must(t, err)
	return queryDatabase(t, sql.OpenDB(connector), statements)
}

// queryDatabase closes db.
func queryDatabase(t testing.TB, db *sql.DB, statements string) (lines []string) {
	t.Helper()
	defer db.Close()
	rows, err := db.QueryContext(context.Background(), statements)
	if err != nil {
		t.Fatalf("%v\nin: %.2000s", err, statements)
	}
	defer rows.Close()
	for more := true; more; more = rows.NextResultSet() {
		for rows.Next() {
			names, err := rows.Columns()
			must(t, err)
			values, into, cells := make([]sql.NullString, len(names)), make([]any, len(names)), make([]string, len(names))
			for i := range into {
				into[i] = &values[i]
			}
			must(t, rows.Scan(into...))
			for i, v := range values {
				if cells[i] = v.String; !v.Valid {
					cells[i] = "NULL"
				}
			}
			lines = append(lines, strings.Join(cells, "|"))
		}
	}
	if err := rows.Err(); err != nil {
		t.Fatalf("%v\nin: %.2000s", err, statements)
	}
	return lines
}
