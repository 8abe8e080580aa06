package lab

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"testing"
)

// KafkaRecord is a record as kcat shows it. A null Key or Value is nil.
type KafkaRecord struct {
	Partition  int
	Key, Value []byte
	// Headers is NAME=VALUE for each, with commas between.
	Headers string
}

// Kcat returns a command that runs kcat against those brokers.
func Kcat(t testing.TB, brokers string, args ...string) *exec.Cmd {
	t.Helper()
	path, _ := exec.LookPath("kcat")
	return exec.Command(firstInstalled(t, "kcat", path), append([]string{"-q", "-b", brokers}, args...)...)
}

// Consume passes on what a read_committed consumer finds in a topic, each
// partition in order. It reads with kcat, to which args are passed.
func Consume(t testing.TB, brokers, topic string, each func(KafkaRecord), args ...string) {
	t.Helper()
	cmd := Kcat(t, brokers, append(args, "-C", "-e", "-t", topic, "-f", `%p %K %S %h\n%k%s`,
		"-X", "isolation.level=read_committed", "-X", "fetch.wait.max.ms=10", "-X", "check.crcs=true")...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.StdoutPipe()
	must(t, err)
	dieWithParent(cmd)
	must(t, cmd.Start())
	defer func() { _ = cmd.Process.Kill() }()
	lines := bufio.NewReaderSize(out, 1<<20)
	take := func(size int) []byte {
		if size < 0 {
			return nil
		}
		data := make([]byte, size)
		_, err := io.ReadFull(lines, data)
		must(t, err)
		return data
	}
	for line, err := lines.ReadString('\n'); err == nil; line, err = lines.ReadString('\n') {
		var r KafkaRecord
		var keySize, valueSize int
		_, err := fmt.Sscan(line, &r.Partition, &keySize, &valueSize)
		must(t, err)
		r.Headers = strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 4)[3]
		r.Key, r.Value = take(keySize), take(valueSize)
		each(r)
	}
	if err := cmd.Wait(); err != nil {
		t.Fatalf("kcat: %v\n%s", err, &stderr)
	}
}
