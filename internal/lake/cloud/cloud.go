// Package cloud opens a folder in S3, ADLS Gen2 or Google Cloud Storage as a
// bucket on which a lake can rely. It is the one package that imports their SDKs.
package cloud

import (
	"context"
	"crypto/rand"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"gocloud.dev/blob"
	"gocloud.dev/blob/driver"
	"gocloud.dev/gcerrors"

	"github.com/tailrace/tailrace/internal/change"
)

// Settings names the settings of all stores.
var Settings = []string{"endpoint", "region", "profile", "access_key_id", "secret_access_key", "sas_token", "credentials_file"}

const (
	// A request is tried for a few seconds. After that the engine, which reports what it waits for, tries again.
	attempts   = 4
	maxBackoff = time.Second
)

// service is what differs between the stores.
type service struct {
	// host matches the part of the URL that names the bucket.
	host, example string
	settings      []string
	open          func(ctx context.Context, host string, settings map[string]string) (*client, error)
}

var services = map[string]service{
	"s3":    {`[\w.-]+`, "s3://BUCKET/FOLDER", []string{"endpoint", "region", "profile", "access_key_id", "secret_access_key"}, openS3},
	"abfss": {`[a-z0-9-]+@[a-z0-9]+\.dfs\.[a-z0-9.-]+`, "abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/FOLDER", []string{"endpoint", "sas_token"}, openAzure},
	"gs":    {`[\w.-]+`, "gs://BUCKET/FOLDER", []string{"endpoint", "credentials_file"}, openGCS},
}

// client is a store's driver, with what that driver leaves out.
type client struct {
	*blob.Bucket
	// reply returns the store's answer, or the zero reply if an error holds none.
	reply func(error) reply
	// access is the fix for a refusal.
	access string
	// beforeWrite, which may be nil, prepares an upload in parts of that size.
	beforeWrite func(as func(any) bool, partBytes int)
	// remove may be nil for the driver's own Delete.
	remove func(ctx context.Context, key string) error
}

// Location is a folder in a bucket.
type Location struct {
	scheme, host string
	// prefix is empty or ends in a slash.
	prefix string
}

// Parse reads a URL such as s3://bucket/folder. Its errors quote nothing of it.
func Parse(text string) (Location, error) {
	scheme, rest, _ := strings.Cut(text, "://")
	l := Location{scheme: strings.ToLower(scheme)}
	s, ok := services[l.scheme]
	if !ok {
		return Location{}, change.Faultf(change.Usage, "the URL names no known object store").WithFix("use s3://, abfss:// or gs://")
	}
	if strings.Contains(rest, "?") {
		return Location{}, change.Faultf(change.Usage, "the URL has an unknown setting").WithFix("this store's settings are %s", strings.Join(s.settings, ", "))
	}
	host, folder, _ := strings.Cut(rest, "/")
	if !regexp.MustCompile(`^` + s.host + `$`).MatchString(host) {
		return Location{}, change.Faultf(change.Usage, "the URL names no bucket").WithFix("write it as %s, with no credentials or port", s.example)
	}
	l.host = host
	for name := range strings.FieldsFuncSeq(folder, func(c rune) bool { return c == '/' }) {
		// The drivers would store these under other names.
		if regexp.MustCompile(`[\x00-\x1f\x7f\x{fffd}"#%\\]|\.$|__0x`).MatchString(name) {
			return Location{}, change.Faultf(change.Usage, "the URL's folder has a name that not every store keeps").
				WithFix(`write it without escapes, without any of "#%%\, and with no dot at the end`)
		}
		l.prefix += name + "/"
	}
	return l, nil
}

func (l Location) String() string {
	return strings.TrimSuffix(l.scheme+"://"+l.host+"/"+l.prefix, "/")
}

// Open finds credentials and returns the folder as a bucket, whose uploads
// together take about memory bytes. It sends nothing to the store.
func (l Location) Open(ctx context.Context, settings map[string]string, memory int64) (*blob.Bucket, error) {
	s := services[l.scheme]
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		if slices.Contains(Settings, name) && !slices.Contains(s.settings, name) {
			return nil, change.Faultf(change.Usage, "%s is not a setting of %s://", name, l.scheme).WithFix("this store's settings are %s", strings.Join(s.settings, ", "))
		}
	}
	if endpoint := settings["endpoint"]; endpoint != "" {
		u, err := url.Parse(endpoint)
		if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || u.User != nil || u.RawQuery != "" {
			return nil, change.Faultf(change.Usage, "the endpoint is not a plain HTTP address").WithFix("write it as https://HOST:PORT, with no credentials")
		}
	}
	c, err := s.open(ctx, l.host, settings)
	if err != nil {
		return nil, err
	}
	b := &bucket{client: c, location: l, uploads: make(chan struct{}, max(1, memory/uploadBytes))}
	return blob.NewBucket(driver.NewPrefixedBucket(b, l.prefix)), nil
}

// tune keeps a commit's connections for the next one, and gives up on one that has gone silent.
func tune(t *http.Transport) {
	t.MaxIdleConnsPerHost, t.ResponseHeaderTimeout = 32, time.Minute
	t.HTTP2 = &http.HTTP2Config{SendPingTimeout: 30 * time.Second}
}

func newHTTPClient() *http.Client {
	t := http.DefaultTransport.(*http.Transport).Clone()
	tune(t)
	return &http.Client{Transport: t}
}

// Probe fails unless the bucket lists, creates a file, refuses to create it again, and
// deletes it. On a store that ignored the condition, racing commits would overwrite each other.
func Probe(ctx context.Context, b *blob.Bucket) (err error) {
	key := "_tailrace-probe-" + rand.Text()
	if _, _, err := b.ListPage(ctx, blob.FirstPageToken, 1, &blob.ListOptions{Prefix: key}); err != nil {
		return err
	}
	create := func() error { return b.WriteAll(ctx, key, []byte(key), &blob.WriterOptions{IfNotExist: true}) }
	defer func() { // even a write that failed may have landed
		if deleteErr := b.Delete(context.WithoutCancel(ctx), key); err == nil && gcerrors.Code(deleteErr) != gcerrors.NotFound {
			err = deleteErr
		}
	}()
	if err := create(); err != nil {
		return err
	}
	if err := create(); err == nil {
		return change.Faultf(change.StopJob, "the store overwrote a file that it was asked to create only if absent, so commits could be lost").WithFix(conditionFix)
	} else if gcerrors.Code(err) != gcerrors.FailedPrecondition {
		return err
	}
	return nil
}

const conditionFix = "upgrade to a release of the store that has conditional writes, and let any proxy pass the If-None-Match header"
