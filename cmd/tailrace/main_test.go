package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/cli"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/deltalake"
	"github.com/tailrace/tailrace/internal/connector/sqlite"
	"github.com/tailrace/tailrace/internal/lab"
)

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"tailrace": main, "lossy-tailrace": lossyMain})
}

// lossyMain is the program with a target that loses a row of each batch that it reads back.
func lossyMain() {
	kind := deltalake.Kind
	kind.OpenTarget = func(ctx context.Context, c connector.Config) (connector.Target, error) {
		target, err := deltalake.Kind.OpenTarget(ctx, c)
		return lossy{target}, err
	}
	os.Exit(cli.Main(sqlite.Kind, kind))
}

type lossy struct{ connector.Target }

func (l lossy) Scan(ctx context.Context, table change.Name, emit connector.Emit) error {
	return l.Target.Scan(ctx, table, func(b *change.Batch) error {
		b.Truncate(max(b.Len()-1, 0))
		return emit(b)
	})
}

func TestScenarios(t *testing.T) {
	testscript.Run(t, scenarios("testdata/sqlite"))
}

func TestPostgresScenarios(t *testing.T) {
	pg := lab.StartPostgres(t, lab.Versions[0])
	requirePassword(t, pg)
	params := scenarios("testdata/postgres")
	setup := params.Setup
	params.Setup = func(env *testscript.Env) error {
		url := pg.NewDatabase(t)
		env.Setenv("PG", url)
		env.Setenv("PG_PLACE", url[strings.LastIndex(url, "@")+1:])
		return setup(env)
	}
	params.Cmds["psql"] = func(ts *testscript.TestScript, _ bool, args []string) {
		ts.Check(ts.Exec(pg.Bin("psql"), "-XAtq", "-v", "ON_ERROR_STOP=1", "-d", ts.Getenv("PG"), "-c", args[0]))
	}
	testscript.Run(t, params)
}

// requirePassword adds the role app, whose password is full of a URL's special characters.
func requirePassword(t *testing.T, pg *lab.Postgres) {
	lab.Exec(t, pg.NewDatabase(t), `CREATE ROLE app SUPERUSER LOGIN PASSWORD 'zebra@/?#% &okapi'`)
	rules, err := os.ReadFile(pg.Dir + "/pg_hba.conf")
	if err == nil {
		err = os.WriteFile(pg.Dir+"/pg_hba.conf", append([]byte("host all app 127.0.0.1/32 scram-sha-256\n"), rules...), 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
	pg.Stop(t)
	pg.Start(t)
}

func scenarios(dir string) testscript.Params {
	return testscript.Params{
		Dir: dir,
		Setup: func(env *testscript.Env) error {
			env.Setenv("TAILRACE_HOME", env.WorkDir+"/home")
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits": exits, "sql": runSQL, "rows": rows, "await": await, "silent": silent,
		},
	}
}

// exits STATUS COMMAND... runs a command that must end with that status.
func exits(ts *testscript.TestScript, _ bool, args []string) {
	status, err := 0, ts.Exec(args[1], args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		status, err = exit.ExitCode(), nil
	}
	if ts.Check(err); strconv.Itoa(status) != args[0] {
		ts.Fatalf("the exit status is %d", status)
	}
}

// silent WORD... fails if the last command printed any of the words.
func silent(ts *testscript.TestScript, _ bool, args []string) {
	for _, word := range args {
		if strings.Contains(ts.ReadFile("stdout")+ts.ReadFile("stderr"), word) {
			ts.Fatalf("the output has %q", word)
		}
	}
}

// sql FILE STATEMENTS runs them in SQLite, and prints the one value of a SELECT.
func runSQL(ts *testscript.TestScript, _ bool, args []string) {
	db, err := sql.Open("sqlite", "file:"+ts.MkAbs(args[0])+"?_pragma=busy_timeout(10000)&_pragma=journal_mode(WAL)")
	ts.Check(err)
	defer db.Close()
	if !strings.HasPrefix(args[1], "SELECT") {
		_, err = db.Exec(args[1])
		ts.Check(err)
		return
	}
	var value string
	ts.Check(db.QueryRow(args[1]).Scan(&value))
	fmt.Fprintln(ts.Stdout(), value)
}

// rows LAKE PIPELINE TABLE prints a copy's column types and its rows.
func rows(ts *testscript.TestScript, _ bool, args []string) {
	text, err := scan(ts, args)
	ts.Check(err)
	fmt.Fprintln(ts.Stdout(), text)
}

// await LAKE PIPELINE TABLE TEXT waits until rows would print that text.
func await(ts *testscript.TestScript, _ bool, args []string) {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		text, err := scan(ts, args)
		if strings.Contains(text, args[3]) {
			return
		}
		if time.Now().After(deadline) {
			ts.Fatalf("the copy holds %q: %v", text, err)
		}
	}
}

func scan(ts *testscript.TestScript, args []string) (string, error) {
	ctx := context.Background()
	target, err := deltalake.Kind.OpenTarget(ctx, connector.Config{
		URL: "delta:" + ts.MkAbs(args[0]), Pipeline: args[1], Cache: ts.MkAbs("reader-cache"), Memory: 1 << 24, Log: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		return "", err
	}
	defer target.Close()
	schema, table, _ := strings.Cut(args[2], ".")
	var types, lines []string
	err = target.Scan(ctx, change.Name{Schema: schema, Table: table}, func(b *change.Batch) error {
		types = nil
		for _, c := range b.Schema.Columns {
			types = append(types, c.Type.String())
		}
		for row := range b.Len() {
			var cells []string
			for c := range b.Columns {
				cells = append(cells, b.Literal(row, c))
			}
			lines = append(lines, strings.Join(cells, " "))
		}
		return nil
	})
	slices.Sort(lines)
	return strings.Join(types, " ") + ": " + strings.Join(lines, "; "), err
}
