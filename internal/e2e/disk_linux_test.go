package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// smallDisk holds the lake and the cache, and returns how to fill it and how to
// make room. Where no file system may be mounted, the run's files get a size limit.
func smallDisk(p *pipeline) (fill, free func(run *process)) {
	t := p.t
	if syscall.Mount("tmpfs", p.dir, "tmpfs", 0, "size=64m") != nil {
		limit := func(bytes uint64) func(*process) {
			return func(run *process) {
				must(t, unix.Prlimit(run.cmd.Process.Pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: bytes, Max: unix.RLIM_INFINITY}, nil))
			}
		}
		return limit(64 << 10), limit(unix.RLIM_INFINITY)
	}
	t.Cleanup(func() { must(t, syscall.Unmount(p.dir, syscall.MNT_DETACH)) })
	fill = func(*process) {
		if os.WriteFile(p.path("ballast"), make([]byte, 64<<20), 0o600) == nil {
			t.Fatal("the disk is not full")
		}
	}
	return fill, func(*process) { must(t, os.Remove(p.path("ballast"))) }
}

func TestFullDisk(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), twoTables)
	fill, free := smallDisk(m.pipeline)
	run := m.start()
	m.awaitState("public.a", "streaming")
	fill(run)
	m.sql("INSERT INTO a SELECT i, md5(i::text) FROM generate_series(11, 30000) i; DELETE FROM a WHERE id = 1")
	end := m.sql("SELECT pg_current_wal_lsn()")[0]
	run.awaitLog("trying again")
	if !m.holds("confirmed_flush_lsn < '" + end + "'" + ourSlot) {
		t.Fatal("the source was told of rows that are not stored")
	}
	m.sql(largeTable)
	if line := m.status().table("public.a"); line.Rows != 10 || line.Lag == 0 {
		t.Fatalf("status hides the stall: %+v", line)
	}
	free(run)
	m.awaitExact("a", "b", "large")

	// Killed while the disk is full.
	fill(run)
	logged := len(run.log())
	m.sql("UPDATE a SET v = md5(v)")
	run.await("another alarm", func() bool { return strings.Contains(run.log()[logged:], "trying again") })
	free(run.signal(syscall.SIGSTOP))
	run.kill()
	m.once()
	m.requireExact("a")
	m.requireNoReload()
}
