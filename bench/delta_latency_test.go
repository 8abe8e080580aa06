//go:build bench

package bench

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/lab"
)

const (
	scatterRounds = 7
	// idle exceeds a local lake's least time between commits.
	idle = 1500 * time.Millisecond
)

// scatter times 1,000 random changes, from their commit in the source to their
// entry in the Delta log, while tailrace runs and is otherwise idle.
func (l lake) scatter(t *testing.T, milliseconds goal) (*section, samples) {
	t.Logf("committing 1,000 changes, %d times after a warm-up", scatterRounds)
	l.settle(t)
	running := watch(t, l.command(t))
	conn, _ := connect(t, l.url)
	defer conn.Close(t.Context())

	var latency samples
	var megabytes []float64
	next := l.awaitIdle(t)
	for round := range 1 + scatterRounds {
		before := fileSizes(t, l.root)
		must(t, conn.Exec(t.Context(), fmt.Sprintf("BEGIN; CALL scatter(%d)", round)).Close())
		must(t, conn.Exec(t.Context(), "COMMIT").Close())
		start := time.Now()
		await(t, "a Delta commit", func() bool {
			if running.Exited() {
				t.Fatalf("tailrace exited:\n%s", &running.stderr)
			}
			return l.hasVersion(next)
		})
		elapsed := time.Since(start)

		timed := next
		next = l.awaitIdle(t)
		if round == 0 {
			continue
		}
		// With the final comparison, this proves that the timed entry held all the changes.
		for version := timed; version < next; version++ {
			entry, err := os.ReadFile(l.logEntry(version))
			must(t, err)
			if bytes.Contains(entry, []byte(`"dataChange":true`)) != (version == timed) {
				t.Fatalf("version %d was timed, and should be the only one before %d to change rows", timed, next)
			}
		}
		var written int64
		for path, size := range fileSizes(t, l.root) {
			written += max(0, size-before[path])
		}
		latency, megabytes = append(latency, sample{elapsed: elapsed}), append(megabytes, float64(written)/1e6)
	}
	running.Stop(syscall.SIGINT)
	whole := running.finish(t)
	lab.RequireMirror(t, l.url, l.table, l.tableDir())

	seconds := latency.seconds()
	report := newSection(t, "1,000 changes into %d rows", l.rows)
	report.figure("commit to Delta log", "%.0f ms", median(seconds)*1000, milliseconds)
	report.figure(fmt.Sprint("slowest of ", scatterRounds), "%.0f ms", seconds[len(seconds)-1]*1000, goal{})
	report.figure("written to the lake", "%.2f MB", median(megabytes), goal{atMost: 1})
	report.ownMemory(samples{whole})
	return report, latency
}

func (l lake) logEntry(version int) string {
	return filepath.Join(l.tableDir(), "_delta_log", fmt.Sprintf("%020d.json", version))
}

func (l lake) hasVersion(version int) bool {
	_, err := os.Stat(l.logEntry(version))
	return err == nil
}

// awaitIdle waits until the table has had no commit for a while, and returns its next version.
func (l lake) awaitIdle(t *testing.T) (next int) {
	await(t, "the table to be idle", func() bool {
		for l.hasVersion(next) {
			next++
		}
		time.Sleep(idle)
		return !l.hasVersion(next)
	})
	return next
}

func fileSizes(t *testing.T, root string) map[string]int64 {
	sizes := map[string]int64{}
	must(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			sizes[path] = info.Size()
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil // a temporary file
		}
		return err
	}))
	return sizes
}
