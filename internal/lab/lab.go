// Package lab gives tests real servers and independent readers. It imports
// nothing of the product, so a fault in the product cannot hide in a check.
//
// scripts/install-lab installs the programs. A test that needs a missing one
// is skipped, or fails when the variable CI is set.
package lab

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

// Main runs a package's tests and then releases what they shared. Call it from
// TestMain in any package that uses SharedPostgres or Binary.
func Main(m *testing.M) int {
	shared.inMain = true
	code := m.Run()
	for _, release := range shared.releases {
		release()
	}
	return code
}

// shared holds what outlives a single test.
var shared struct {
	sync.Mutex
	inMain   bool
	releases []func()
	servers  map[int]*Postgres
	binary   string
}

func requireMain(t testing.TB) {
	t.Helper()
	if !shared.inMain {
		t.Fatal("this package needs: func TestMain(m *testing.M) { os.Exit(lab.Main(m)) }")
	}
}

// Binary builds cmd/tailrace, once per test binary, and returns its path.
func Binary(t testing.TB) string {
	t.Helper()
	requireMain(t)
	shared.Lock()
	defer shared.Unlock()
	if shared.binary == "" {
		dir, err := os.MkdirTemp("", "tailrace-bin-")
		must(t, err)
		shared.releases = append(shared.releases, func() { _ = os.RemoveAll(dir) })
		path := filepath.Join(dir, "tailrace")
		output(t, exec.Command("go", "build", "-buildvcs=false", "-o", path, "github.com/tailrace/tailrace/cmd/tailrace"))
		shared.binary = path
	}
	return shared.binary
}

// Program returns the path of a program in one of install-lab's environments.
func Program(t testing.TB, env, name string) string {
	t.Helper()
	return firstInstalled(t, env, filepath.Join(cacheDir(), env, "bin", name))
}

func firstInstalled(t testing.TB, env string, paths ...string) string {
	t.Helper()
	for _, path := range paths {
		if _, err := os.Stat(path); err == nil {
			return path
		}
	}
	reason := env + " is not installed: run scripts/install-lab " + env
	if os.Getenv("CI") != "" {
		t.Fatal(reason)
	}
	// go test hides all that a passing package prints, so tell the terminal itself.
	if terminal, err := os.OpenFile("/dev/tty", os.O_WRONLY, 0); err == nil {
		defer terminal.Close()
		if !testing.Verbose() {
			fmt.Fprintf(terminal, "skipped %s: %s\n", t.Name(), reason)
		}
	}
	t.Skip(reason)
	return ""
}

// cacheDir must agree with scripts/install-lab.
func cacheDir() string {
	if dir := os.Getenv("TAILRACE_LAB"); dir != "" {
		return dir
	}
	if os.Geteuid() == 0 {
		return "/var/cache/tailrace-lab"
	}
	if dir := os.Getenv("XDG_CACHE_HOME"); dir != "" {
		return filepath.Join(dir, "tailrace-lab")
	}
	return filepath.Join(os.Getenv("HOME"), ".cache", "tailrace-lab")
}

// Python runs a script that may import deltalake, pyarrow, polars and duckdb,
// and returns its standard output. The test fails if the script does.
func Python(t testing.TB, script string, args ...string) []byte {
	t.Helper()
	// Skip the interpreter's shutdown, which deltalake's threads can abort.
	script += "\nimport os, sys; sys.stdout.flush(); os._exit(0)"
	cmd := exec.Command(Program(t, "readers", "python"), append([]string{"-I", "-X", "utf8", "-c", script}, args...)...)
	cmd.Env = append(os.Environ(), "AWS_EC2_METADATA_DISABLED=true")
	return output(t, cmd)
}

func output(t testing.TB, cmd *exec.Cmd) []byte {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd.Path, err, out, &stderr)
	}
	return out
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
