package lab

import (
	"fmt"
	"os"
	"slices"
	"testing"
)

func TestMain(m *testing.M) { os.Exit(Main(m)) }

func requireRows(t *testing.T, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("got  %q\nwant %q", got, want)
	}
}

func TestRestartKeepsDataAndSettings(t *testing.T) {
	for _, version := range Versions {
		t.Run(fmt.Sprint(version), func(t *testing.T) {
			pg := StartPostgres(t, version, "fsync=on", "DateStyle=German, DMY")
			url := pg.NewDatabase(t)
			Exec(t, url, "CREATE TABLE t (d date, s text, n text); INSERT INTO t VALUES ('2020-01-31', '', NULL)")
			pg.Stop(t)
			if _, err := query(url, "SELECT 1"); err == nil {
				t.Fatal("a stopped server answered")
			}
			pg.Start(t)
			requireRows(t, Query(t, url, "SELECT *, current_setting('fsync'), current_setting('server_version_num')::int / 10000 FROM t"),
				fmt.Sprint("31.01.2020||NULL|on|", version))
		})
	}
}

func TestDatabaseIsDroppedWithItsSlots(t *testing.T) {
	pg := SharedPostgres(t, Versions[0])
	var name string
	t.Run("owner", func(t *testing.T) {
		url := pg.NewDatabase(t)
		name = Query(t, url, "SELECT current_database(), pg_create_logical_replication_slot('s', 'pgoutput') IS NULL")[0]
	})
	requireRows(t, Query(t, pg.URL("postgres", "postgres"),
		"SELECT slot_name FROM pg_replication_slots UNION SELECT datname FROM pg_database WHERE datname || '|f' = '"+name+"'"))
}
