package disk_test

import (
	"errors"
	"io/fs"
	"os"
	"runtime"
	"syscall"
	"testing"

	"gocloud.dev/blob"
	"golang.org/x/sys/unix"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake/disk"
)

func TestFailedWriteKeepsItsCauseAndLeavesNothing(t *testing.T) {
	b := must(disk.Open(t.TempDir()))
	var limit syscall.Rlimit
	check(syscall.Getrlimit(syscall.RLIMIT_FSIZE, &limit))
	w := must(b.NewWriter(t.Context(), "a", &blob.WriterOptions{DisableContentTypeDetection: true}))
	check(syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1 << 20, Max: limit.Max}))
	_, written := w.Write(make([]byte, 2<<20))
	check(syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit))
	if closed := w.Close(); !errors.Is(written, syscall.EFBIG) || !errors.Is(closed, syscall.EFBIG) {
		t.Errorf("Write: %v; Close: %v", written, closed)
	}
	if change.FixOf(written) == "" || change.ClassOf(written) != change.Passing {
		t.Errorf("%v has no fix, or does not pass", written)
	}
	if keys := list(t, b, 5, nil); keys != nil {
		t.Errorf("left %v", keys)
	}
}

func TestForbiddenFolderIsReported(t *testing.T) {
	dir := t.TempDir()
	b := must(disk.Open(dir))
	check(os.Mkdir(dir+"/shut", 0))
	done := make(chan [2]error)
	go func() {
		// Root ignores modes, so this thread gives up its capabilities. It ends with the goroutine.
		runtime.LockOSThread()
		check(unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0]))
		_, listed := b.List(nil).Next(t.Context())
		done <- [2]error{listed, b.WriteAll(t.Context(), "shut/a", nil, nil)}
	}()
	for _, err := range <-done {
		if !errors.Is(err, fs.ErrPermission) {
			t.Errorf("got %v", err)
		}
	}
}
