package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/lab"
)

func TestHistoriesWhileRunning(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		m := newHistories(t, version)
		run := m.start()
		m.awaitState("truncate.t", "streaming")
		playHistories(m, patience, func() {})
		run.stop()
	})
}

func TestHistoriesWhilePaused(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		m := newHistories(t, version)
		m.awaitFreeSlot()
		slot := m.sql("SELECT slot_name" + ourSlot)[0]
		m.sql(fmt.Sprintf("SELECT pg_copy_logical_replication_slot('%s', 'early')", slot))
		playHistories(m, 0, func() { m.once() })

		// A server that crashes can put a slot back, and then sends all again.
		m.awaitFreeSlot()
		m.sql(fmt.Sprintf("SELECT pg_drop_replication_slot('%s'); SELECT pg_copy_logical_replication_slot('early', '%[1]s')", slot))
		again := m.once("--json").report()
		for _, h := range histories {
			if table := again.table(h.name + ".t"); table.State != "paused" || table.Changes+table.Loaded > 0 {
				t.Errorf("%s was not left alone: %+v", h.name, table)
			}
		}
	})
}

func newHistories(t *testing.T, version int) *mirror {
	m := newMirror(t, lab.SharedPostgres(t, version), alterPublication+
		`DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET logical_decoding_work_mem = 64', current_database()); END $$`)
	for _, h := range histories {
		m.sql(fmt.Sprintf("CREATE SCHEMA %s; SET search_path = %[1]s; %s", h.name, cmp.Or(h.setup, plainTable)))
	}
	m.once()
	return m
}

// playHistories takes every history a step further, lets the pipeline catch up, and compares.
func playHistories(m *mirror, wait time.Duration, catchUp func()) {
	for step := 0; ; step++ {
		var changed []lab.Mirror
		for _, h := range histories {
			if step < len(h.steps) {
				m.sql("SET search_path = " + h.name + "; " + h.steps[step])
				changed = append(changed, lab.Mirror{Relation: h.name + ".t", DeltaDir: m.path("lake/" + h.name + "/t")})
			}
		}
		if changed == nil {
			break
		}
		catchUp()
		m.compare(wait, changed)
	}
	logs := m.logs()
	for _, h := range histories {
		if reloaded := strings.Contains(logs, " "+h.name+".t: reloading"); reloaded != h.reloads {
			m.t.Errorf("%s: reloaded is %t, want %t", h.name, reloaded, h.reloads)
		}
		if got := strings.Join(m.columns("lake/"+h.name+"/t"), " "); h.columns != "" && got != h.columns {
			m.t.Errorf("%s has the columns %s, want %s", h.name, got, h.columns)
		}
	}
}

// columns returns the names in the last schema of a Delta table's log.
func (p *pipeline) columns(table string) (names []string) {
	entries, err := filepath.Glob(p.path(table + "/_delta_log/*.json"))
	must(p.t, err)
	var schema struct{ Fields []struct{ Name string } }
	for _, entry := range entries {
		text, err := os.ReadFile(entry)
		must(p.t, err)
		for line := range strings.Lines(string(text)) {
			var action struct{ MetaData struct{ SchemaString string } }
			if must(p.t, json.Unmarshal([]byte(line), &action)); action.MetaData.SchemaString != "" {
				must(p.t, json.Unmarshal([]byte(action.MetaData.SchemaString), &schema))
			}
		}
	}
	for _, field := range schema.Fields {
		names = append(names, field.Name)
	}
	return names
}
