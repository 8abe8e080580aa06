package lab

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// Versions are the major versions of PostgreSQL that the tests run on.
var Versions = []int{15, 18}

var defaultSettings = []string{
	"listen_addresses=127.0.0.1",
	"unix_socket_directories=",
	"wal_level=logical",
	"max_replication_slots=40",
	"max_wal_senders=40",
	"max_connections=200",
	"fsync=off",
	"timezone=UTC",
}

// patience bounds each wait for a server. It is generous, for busy machines.
const patience = time.Minute

// Postgres is a server on 127.0.0.1 that trusts every user. Its superuser is postgres.
type Postgres struct {
	Port int
	Dir  string // the data folder

	bin       string
	process   *Process // nil while stopped
	databases atomic.Int64
}

// StartPostgres starts a server that lasts as long as the test. Each setting,
// "name=value", goes to postgresql.conf, so ALTER SYSTEM can override it.
func StartPostgres(t testing.TB, version int, settings ...string) *Postgres {
	t.Helper()
	return newPostgres(t, version, settings, t.Cleanup)
}

// SharedPostgres returns the test binary's one server of that version. Keep to
// a database from NewDatabase, and do not stop the server. It needs Main.
func SharedPostgres(t testing.TB, version int) *Postgres {
	t.Helper()
	requireMain(t)
	shared.Lock()
	defer shared.Unlock()
	if shared.servers == nil {
		shared.servers = map[int]*Postgres{}
	}
	if shared.servers[version] == nil {
		shared.servers[version] = newPostgres(t, version, nil, func(release func()) {
			shared.releases = append(shared.releases, release)
		})
	}
	return shared.servers[version]
}

func newPostgres(t testing.TB, version int, settings []string, cleanup func(func())) *Postgres {
	t.Helper()
	env := postgresEnv(version)
	server := firstInstalled(t, env, postgresPaths(version, "postgres")...)

	// Not t.TempDir, which the server's user may be unable to enter.
	dir, err := os.MkdirTemp("", "tailrace-"+env+"-")
	must(t, err)
	pg := &Postgres{Dir: dir, bin: filepath.Dir(server)}
	cleanup(func() {
		if pg.process != nil {
			pg.process.Stop(syscall.SIGQUIT)
		}
		_ = os.RemoveAll(dir)
	})
	must(t, giveToServerUser(dir))
	output(t, pg.Command(t, "initdb", "-D", dir, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"))

	var conf strings.Builder
	quote := strings.NewReplacer(`'`, `''`, `\`, `\\`)
	for _, list := range [][]string{defaultSettings, settings} {
		for _, setting := range list {
			name, value, _ := strings.Cut(setting, "=")
			fmt.Fprintf(&conf, "%s = '%s'\n", name, quote.Replace(value))
		}
	}
	must(t, os.WriteFile(filepath.Join(dir, "postgresql.conf"), []byte(conf.String()), 0o600))

	// Another process can take a free port before the server binds it.
	for range 3 {
		pg.Port = freePort(t)
		if err = pg.start(t); err == nil {
			break
		}
	}
	must(t, err)
	return pg
}

func postgresEnv(version int) string { return fmt.Sprint("pg", version) }

// postgresPaths lists where a program may be: in the cache, or from Debian.
func postgresPaths(version int, name string) []string {
	return []string{
		filepath.Join(cacheDir(), postgresEnv(version), "bin", name),
		fmt.Sprintf("/usr/lib/postgresql/%d/bin/%s", version, name),
	}
}

func freePort(t testing.TB) int {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	return listener.Addr().(*net.TCPAddr).Port
}

// Bin returns the path of one of this version's programs, such as pgbench.
func (pg *Postgres) Bin(name string) string { return filepath.Join(pg.bin, name) }

// Command prepares one of this version's programs to run as the owner of Dir.
func (pg *Postgres) Command(t testing.TB, name string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.Command(pg.Bin(name), args...)
	cmd.Dir = pg.Dir
	must(t, runAsServerUser(cmd))
	return cmd
}

// URL returns the address of a database for a user.
func (pg *Postgres) URL(user, database string) string {
	u := url.URL{Scheme: "postgres", User: url.User(user), Host: fmt.Sprint("127.0.0.1:", pg.Port), Path: "/" + database}
	return u.String()
}

// Start starts a stopped server on the same port.
func (pg *Postgres) Start(t testing.TB) {
	t.Helper()
	must(t, pg.start(t))
}

func (pg *Postgres) start(t testing.TB) error {
	t.Helper()
	logPath := filepath.Join(pg.Dir, "server.log")
	log, err := os.OpenFile(logPath, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	must(t, err)
	defer log.Close()
	must(t, giveToServerUser(logPath))

	cmd := pg.Command(t, "postgres", "-D", pg.Dir, "-p", fmt.Sprint(pg.Port))
	cmd.Stdout, cmd.Stderr = log, log
	pg.process = StartProcess(t, cmd)
	for deadline := time.Now().Add(patience); !pg.process.Exited() && time.Now().Before(deadline); {
		// The server's own word: a connection might reach a stranger on the port.
		state, _ := os.ReadFile(filepath.Join(pg.Dir, "postmaster.pid"))
		if strings.HasPrefix(string(state), fmt.Sprintln(cmd.Process.Pid)) && strings.Contains(string(state), "\nready") {
			return nil
		}
		time.Sleep(5 * time.Millisecond)
	}
	pg.process.Stop(syscall.SIGQUIT)
	pg.process = nil
	text, _ := os.ReadFile(logPath)
	return fmt.Errorf("PostgreSQL did not start:\n%s", text)
}

// Stop shuts the server down and keeps its data. A clean shutdown waits for
// replication clients, so after five seconds it becomes an immediate one.
func (pg *Postgres) Stop(t testing.TB) {
	t.Helper()
	process := pg.process
	if process == nil {
		t.Fatal("PostgreSQL is already stopped")
		return
	}
	defer time.AfterFunc(5*time.Second, func() { process.Stop(syscall.SIGQUIT) }).Stop()
	process.Stop(syscall.SIGINT)
	pg.process = nil
}

// NewDatabase creates a UTF8 database and returns the superuser's URL for it.
// The database and its replication slots are dropped when the test ends.
func (pg *Postgres) NewDatabase(t testing.TB) string {
	t.Helper()
	name := fmt.Sprint("test", pg.databases.Add(1))
	Exec(t, pg.URL("postgres", "postgres"), "CREATE DATABASE "+name)
	t.Cleanup(func() {
		if pg.process == nil {
			return
		}
		if err := pg.dropDatabase(name); err != nil {
			t.Errorf("drop database %s: %v", name, err)
		}
	})
	return pg.URL("postgres", name)
}

// dropDatabase retries, since a slot stays active until its sender has exited.
func (pg *Postgres) dropDatabase(name string) error {
	admin := pg.URL("postgres", "postgres")
	for deadline := time.Now().Add(patience); ; time.Sleep(20 * time.Millisecond) {
		_, err := query(admin, "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = '"+name+"'")
		if err != nil {
			return err
		}
		_, err = query(admin, "DROP DATABASE IF EXISTS "+name+" WITH (FORCE)")
		if err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// Exec runs one or more statements on a new connection. Several statements
// form one transaction unless they say otherwise.
func Exec(t testing.TB, url, sql string) {
	t.Helper()
	Query(t, url, sql)
}

// Query is Exec that returns the last statement's rows, in the server's order
// and in the form that DeltaRows uses.
func Query(t testing.TB, url, sql string) []string {
	t.Helper()
	results, err := query(url, sql)
	if err != nil {
		t.Fatalf("%v\nin: %.2000s", err, sql)
	}
	if len(results) == 0 {
		return nil
	}
	var rows []string
	for _, row := range results[len(results)-1].Rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			if cells[i] = string(cell); cell == nil {
				cells[i] = "NULL"
			}
		}
		rows = append(rows, strings.Join(cells, "|"))
	}
	return rows
}

// query does not use the test's context, which ends before cleanups run.
func query(url, sql string) ([]*pgconn.Result, error) {
	ctx := context.Background()
	conn, err := pgconn.Connect(ctx, url)
	if err != nil {
		return nil, err
	}
	defer conn.Close(ctx)
	return conn.Exec(ctx, sql).ReadAll()
}
