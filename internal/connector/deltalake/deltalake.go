// Package deltalake is the Delta Lake target.
package deltalake

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/lake"
	"github.com/tailrace/tailrace/internal/lake/delta"
	"github.com/tailrace/tailrace/internal/lake/disk"
)

// Kind describes Delta Lake.
var Kind = connector.Kind{
	Name:      "delta",
	Schemes:   []string{"delta"},
	Settings:  []string{"deletes", "retention"},
	Abilities: "tables on local disk, merged by deletion vectors or by rewriting",
	TestedOn:  "read back with deltalake 1.5, Polars, DuckDB and pyarrow",
	Address: func(url string) (string, error) {
		dir, err := directory(url)
		return "delta:" + dir, err
	},
	OpenTarget:    open,
	HasChangeFeed: true,
}

func directory(url string) (string, error) {
	_, dir, _ := strings.Cut(url, ":")
	dir = strings.TrimPrefix(dir, "file://")
	switch {
	case dir == "":
		return "", change.Faultf(change.Usage, "the Delta URL names no folder").WithFix("write it as delta:./lake")
	case strings.Contains(dir, "://"):
		return "", change.Faultf(change.Usage, "Delta tables can only be kept on local disk").WithFix("write the URL as delta:./lake")
	case strings.Contains(dir, "?"):
		return "", change.Faultf(change.Usage, "the Delta URL has an unknown setting").WithFix("the settings are deletes and retention")
	}
	if rest, ok := strings.CutPrefix(dir, "~/"); ok { // no shell expands it after "delta:"
		home, err := os.UserHomeDir()
		return filepath.Join(home, rest), err
	}
	return filepath.Abs(dir)
}

func open(_ context.Context, c connector.Config) (connector.Target, error) {
	dir, err := directory(c.URL)
	if err != nil {
		return nil, err
	}
	o := lake.Options{Config: c, MinInterval: time.Second, Probe: func(context.Context) error { return probe(dir) }}
	switch deletes := c.Settings["deletes"]; strings.ToLower(deletes) {
	case "", "vectors":
	case "rewrite":
		o.Rewrite = true
	default:
		return nil, change.Faultf(change.Usage, "deletes cannot be %q", deletes).WithFix("use vectors or rewrite")
	}
	retention := 24 * time.Hour
	if text := c.Settings["retention"]; text != "" {
		if retention, err = time.ParseDuration(text); err != nil || retention < time.Hour {
			return nil, change.Faultf(change.Usage, "retention cannot be %q", text).WithFix("give an hour or more, such as 168h for a week")
		}
	}
	if o.Bucket, err = disk.Open(dir); err != nil {
		return nil, err
	}
	o.Format = delta.New(o.Bucket, retention)
	return lake.New(o), nil
}

// probe tries a file in the nearest folder that exists.
func probe(dir string) error {
	f, err := os.CreateTemp(dir, ".tailrace-probe")
	if errors.Is(err, fs.ErrNotExist) && filepath.Dir(dir) != dir {
		if _, statErr := os.Stat(dir); statErr != nil {
			return probe(filepath.Dir(dir))
		}
	}
	if err != nil {
		return change.Faultf(change.StopJob, "cannot write in %s: %w", dir, errors.Unwrap(err)).
			WithFix("choose a folder that this user can write to")
	}
	return errors.Join(f.Close(), os.Remove(f.Name()))
}
