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
	"github.com/tailrace/tailrace/internal/lake/cloud"
	"github.com/tailrace/tailrace/internal/lake/delta"
	"github.com/tailrace/tailrace/internal/lake/disk"
)

// Kind describes Delta Lake.
var Kind = connector.Kind{
	Name:      "delta",
	Schemes:   []string{"delta"},
	Settings:  append([]string{"deletes", "retention"}, cloud.Settings...),
	Abilities: "tables on local disk, S3, ADLS Gen2 or GCS, merged by deletion vectors or by rewriting",
	TestedOn:  "read back with deltalake 1.5, Polars, DuckDB and pyarrow; MinIO, Azurite and fake-gcs-server, but no real cloud",
	Address: func(url string) (string, error) {
		if address, ok := inCloud(url); ok {
			location, err := cloud.Parse(address)
			return "delta:" + location.String(), err
		}
		dir, err := directory(url)
		return "delta:" + dir, err
	},
	OpenTarget:    open,
	HasChangeFeed: true,
}

// inCloud returns the object store's URL within a Delta URL, if there is one.
func inCloud(url string) (string, bool) {
	_, address, _ := strings.Cut(url, ":")
	return address, strings.Contains(address, "://") && !strings.HasPrefix(address, "file://")
}

func directory(url string) (string, error) {
	_, dir, _ := strings.Cut(url, ":")
	dir = strings.TrimPrefix(dir, "file://")
	switch {
	case dir == "":
		return "", change.Faultf(change.Usage, "the Delta URL names no folder").WithFix("write it as delta:./lake")
	case strings.Contains(dir, "?"):
		return "", change.Faultf(change.Usage, "the Delta URL has an unknown setting").WithFix("the settings are deletes and retention")
	}
	if rest, ok := strings.CutPrefix(dir, "~/"); ok { // no shell expands it after "delta:"
		home, err := os.UserHomeDir()
		return filepath.Join(home, rest), err
	}
	return filepath.Abs(dir)
}

func open(ctx context.Context, c connector.Config) (_ connector.Target, err error) {
	o := lake.Options{Config: c}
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
	if address, ok := inCloud(c.URL); ok {
		err = useCloud(ctx, &o, address)
	} else {
		err = useDisk(&o)
	}
	if err != nil {
		return nil, err
	}
	o.Format = delta.New(o.Bucket, retention)
	return lake.New(o), nil
}

func useCloud(ctx context.Context, o *lake.Options, address string) error {
	location, err := cloud.Parse(address)
	if err != nil {
		return err
	}
	uploads := o.Memory / 4
	bucket, err := location.Open(ctx, o.Settings, uploads)
	o.Bucket, o.Memory, o.Remote, o.MinInterval = bucket, o.Memory-uploads, true, 30*time.Second
	o.Probe = func(ctx context.Context) error { return cloud.Probe(ctx, bucket) }
	return err
}

func useDisk(o *lake.Options) error {
	for _, name := range cloud.Settings {
		if o.Settings[name] != "" {
			return change.Faultf(change.Usage, "%s is a setting of object stores, and the Delta URL names a local folder", name).
				WithFix("leave it out, or write the URL as delta:s3://BUCKET/FOLDER")
		}
	}
	dir, err := directory(o.URL)
	if err != nil {
		return err
	}
	o.MinInterval, o.Probe = time.Second, func(context.Context) error { return probe(dir) }
	o.Bucket, err = disk.Open(dir)
	return err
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
