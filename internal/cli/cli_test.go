package cli

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/engine"
	"github.com/tailrace/tailrace/internal/lake/disk"
)

func TestDefaultNameIsStable(t *testing.T) {
	a, b := "delta:/data/My Lake", "delta:/data/raw"
	if got := defaultName("postgres://db:5432/shop", []string{b, a}); got != "shop-my_lake-7ddeef37" {
		t.Errorf("the name is %s, so running pipelines would lose their tables", got)
	}
}

func TestPanelShowsRateAndStaysSmall(t *testing.T) {
	report := func(rows int64) (r engine.Report) {
		for i := range 5000 {
			r.Tables = append(r.Tables, engine.TableReport{Table: fmt.Sprintf("s.t\x1b%d", i), State: engine.Loading, Loaded: rows, Expected: 1000})
		}
		return r
	}
	start := time.Now()
	p := progress{samples: []sample{{at: start}}}
	// The first 300 rows are from an earlier run, and are no part of the rate.
	p.observe(start.Add(time.Second), report(300))
	if !p.observe(start.Add(3*time.Second), report(500)) {
		t.Error("a load looks idle")
	}
	panel := p.panel(report(500), func() (int, int) { return 80, 24 })
	if want := `s.t\x1b0       ████████░░░░░░░░ 50%, 500 rows, 100/s, 5.0s left`; len(panel) != maxBars+2 || panel[0] != want {
		t.Errorf("the panel is\n%s\nwant it to start\n%s", strings.Join(panel, "\n"), want)
	}
	if p.observe(start.Add(4*time.Second), report(500)) {
		t.Error("an idle pipeline would print a line")
	}
}

func TestLogsGoAboveThePanel(t *testing.T) {
	var out strings.Builder
	c := &console{out: &out}
	c.show([]string{"one", "two"})
	out.Reset()
	slog.New(logHandler{console: c}).With("target", "delta:/a").Warn("reloading", "table", "s.a\nb", "reason", "why", "fix", "A;\nB;")
	const want = " warning: s.a\\nb: reloading (target delta:/a): why\n  fix: A;\n       B;\n\x1b[?7lone\ntwo\x1b[?7h\n"
	if got := out.String(); !strings.HasPrefix(got, "\r\x1b[2A\x1b[J") || !strings.HasSuffix(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestErrorsLoseTheLibrariesNoise(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	bucket, err := disk.Open(file)
	if err = errors.Join(err, os.WriteFile(file, nil, 0o600)); err != nil {
		t.Fatal(err)
	}
	defer bucket.Close()
	_, err = bucket.ReadAll(t.Context(), "a")
	if got, want := withFix(err.Error(), ""), "open "+file+"/a: not a directory"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if got := withFix("failed to connect:\n\ta: refused\n\ta: refused\n\tb: refused", ""); got != "failed to connect: a: refused b: refused" {
		t.Errorf("got %q", got)
	}
}

func TestSummaryOfSupersededRunLeavesTheLogAlone(t *testing.T) {
	s := summary{Report: engine.Report{Pipeline: "p", Tables: []engine.TableReport{{State: engine.Paused, Changes: 2}}}, superseded: true}
	s.Log.Holder = "the slot"
	if got := s.text(); got != "p: this run applied 2 changes in 0.0s.\n" {
		t.Errorf("got %q", got)
	}
}
