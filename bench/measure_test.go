//go:build bench

package bench

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/lab"
)

// memory is a process's peak use in bytes, with and without mapped files.
type memory struct{ resident, anonymous float64 }

type sample struct {
	elapsed time.Duration
	memory
}

type samples []sample

// seconds returns the times in ascending order.
func (runs samples) seconds() []float64 {
	var seconds []float64
	for _, run := range runs {
		seconds = append(seconds, run.elapsed.Seconds())
	}
	slices.Sort(seconds)
	return seconds
}

func (runs samples) peak() (m memory) {
	for _, run := range runs {
		m = memory{max(m.resident, run.resident), max(m.anonymous, run.anonymous)}
	}
	return m
}

func median(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

// watched is a running program whose memory is sampled every 10 ms.
type watched struct {
	*lab.Process
	cmd    *exec.Cmd
	start  time.Time
	stderr bytes.Buffer
	peak   chan memory
}

func watch(t *testing.T, cmd *exec.Cmd) *watched {
	w := &watched{cmd: cmd, start: time.Now(), peak: make(chan memory, 1)}
	cmd.Stderr = &w.stderr
	w.Process = lab.StartProcess(t, cmd)
	t.Cleanup(func() { w.Stop(syscall.SIGKILL) })
	go func() {
		var m memory
		for ; !w.Exited(); time.Sleep(10 * time.Millisecond) {
			status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", cmd.Process.Pid))
			m = memory{max(m.resident, statusBytes(status, "VmHWM:")), max(m.anonymous, statusBytes(status, "RssAnon:"))}
		}
		w.peak <- m
	}()
	return w
}

// statusBytes gives 0 for a missing field, as in a process that has just exited.
func statusBytes(status []byte, field string) float64 {
	var kib float64
	_, rest, _ := strings.Cut(string(status), field)
	_, _ = fmt.Sscan(rest, &kib)
	return kib * 1024
}

// finish waits for the program, which must succeed.
func (w *watched) finish(t *testing.T) sample {
	t.Helper()
	state := w.Wait()
	s := sample{elapsed: time.Since(w.start)}
	if !state.Success() {
		t.Fatalf("%s: %s\n%s", w.cmd, state, &w.stderr)
	}
	if s.memory = <-w.peak; s.anonymous == 0 {
		t.Fatalf("%s: /proc told nothing of its memory", w.cmd)
	}
	return s
}

// await returns within about a millisecond of done becoming true.
func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for " + what)
		}
	}
}
