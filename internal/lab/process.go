package lab

import (
	"os"
	"os/exec"
	"runtime"
	"testing"
)

// Process is a child that, on Linux, does not outlive the test binary even if
// that is killed.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
}

// StartProcess starts cmd. The caller must call Stop or Wait, and not cmd.Wait.
func StartProcess(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{cmd: cmd, done: make(chan struct{})}
	dieWithParent(cmd)
	started := make(chan error)
	go func() {
		defer close(p.done)
		// Linux signals the child when the thread that started it ends.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // the outcome is in cmd.ProcessState
		}
	}()
	must(t, <-started)
	return p
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait waits for the process to end.
func (p *Process) Wait() *os.ProcessState {
	<-p.done
	return p.cmd.ProcessState
}

// Stop signals the process, if it still runs, and waits for it to end.
func (p *Process) Stop(signal os.Signal) *os.ProcessState {
	_ = p.cmd.Process.Signal(signal)
	return p.Wait()
}
