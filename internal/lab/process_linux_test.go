package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// rerun runs the calling test in a child, in which LAB_CHILD is set.
func rerun(t *testing.T, env ...string) (string, error) {
	cmd := exec.Command(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(append(os.Environ(), "LAB_CHILD=1"), env...)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func TestServerDiesWithKilledTest(t *testing.T) {
	if os.Getenv("LAB_CHILD") != "" {
		fmt.Print("dir=", StartPostgres(t, Versions[0]).Dir)
		must(t, syscall.Kill(os.Getpid(), syscall.SIGKILL))
		select {}
	}
	SharedPostgres(t, Versions[0]) // skips if there is no server
	out, _ := rerun(t)
	_, dir, found := strings.Cut(out, "dir=")
	if !found {
		t.Fatal(out)
	}
	defer func() { must(t, os.RemoveAll(dir)) }()
	for deadline := time.Now().Add(patience); ; time.Sleep(10 * time.Millisecond) {
		log, err := os.ReadFile(filepath.Join(dir, "server.log"))
		must(t, err)
		if strings.Contains(string(log), "database system is shut down") {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("the server still runs:\n%s", log)
		}
	}
}

func TestMissingProgramSkipsExceptInCI(t *testing.T) {
	if os.Getenv("LAB_CHILD") != "" {
		Python(t, "pass")
		return
	}
	empty := "TAILRACE_LAB=" + t.TempDir()
	for ci, outcome := range map[string]string{"CI=": "--- SKIP", "CI=true": "--- FAIL"} {
		out, _ := rerun(t, empty, ci)
		requireMentions(t, out, outcome, "scripts/install-lab readers")
	}
}
