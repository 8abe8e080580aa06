package cloud_test

import (
	"errors"
	"io"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"testing"

	"gocloud.dev/blob"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/deltalake"
	tt "github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/lab"
	"github.com/tailrace/tailrace/internal/lake/cloud"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(m)) }

// rig is a new folder in a store, reached through a proxy.
type rig struct {
	*lab.StoreProxy
	t        *testing.T
	store    *lab.ObjectStore
	url      string
	settings map[string]string
}

// newRig needs the store's variables to be set.
func newRig(t *testing.T, scheme string) *rig {
	store := lab.SharedStore(t, scheme)
	proxy := store.NewProxy(t)
	return &rig{proxy, t, store, store.NewFolder(), map[string]string{"endpoint": proxy.Endpoint}}
}

// only is for a test of one store, which may change the environment.
func only(t *testing.T, scheme string) *rig {
	lab.SharedStore(t, scheme).Setenv(t)
	return newRig(t, scheme)
}

// onEach runs a test on all stores at once.
func onEach(t *testing.T, test func(*testing.T, *rig)) {
	for _, scheme := range lab.Schemes {
		lab.SharedStore(t, scheme).Setenv(t)
		t.Run(scheme, func(t *testing.T) {
			t.Parallel()
			test(t, newRig(t, scheme))
		})
	}
}

func (r *rig) must(errs ...error) {
	r.t.Helper()
	if err := errors.Join(errs...); err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) tryOpen(pipeline string) (connector.Target, error) {
	return deltalake.Kind.OpenTarget(r.t.Context(), connector.Config{
		URL: "delta:" + r.url, Settings: r.settings, Pipeline: pipeline, Cache: r.t.TempDir(), Memory: 128 << 20, Log: slog.New(slog.DiscardHandler),
	})
}

func (r *rig) open() connector.Target {
	r.t.Helper()
	target, err := r.tryOpen(tt.Pipeline)
	r.must(err)
	r.t.Cleanup(func() { r.must(target.Close()) })
	return target
}

func (r *rig) drive() *tt.Driver { return tt.NewDriver(r.t, r.open()) }

// bucket allows one upload in parts at a time.
func (r *rig) bucket() *blob.Bucket {
	r.t.Helper()
	location, err := cloud.Parse(r.url)
	r.must(err)
	b, err := location.Open(r.t.Context(), r.settings, 0)
	r.must(err)
	r.t.Cleanup(func() { r.must(b.Close()) })
	return b
}

func (r *rig) requireEmpty() {
	r.t.Helper()
	if file, err := r.bucket().List(nil).Next(r.t.Context()); !errors.Is(err, io.EOF) {
		r.t.Fatalf("the folder holds %+v, %v", file, err)
	}
}

// claim does what a run does first.
func (r *rig) claim() error {
	target, err := r.tryOpen(tt.Pipeline)
	if err != nil {
		return err
	}
	defer target.Close()
	record, err := target.Record(r.t.Context())
	if err != nil || record != nil {
		return err
	}
	return target.SaveRecord(r.t.Context(), &connector.Record{Format: connector.Format, Serial: 1, Epoch: 1})
}

// requireFault also requires that no secret is told, and that the user has a fix for what does not pass.
func requireFault(t *testing.T, err error, class change.Class, part string) {
	t.Helper()
	if err == nil {
		t.Fatalf("got no error, want %q", part)
	}
	text := err.Error() + "; " + change.FixOf(err)
	if change.ClassOf(err) != class || !strings.Contains(text, part) || (change.FixOf(err) == "") != (class == change.Passing) {
		t.Fatalf("got class %d with %q, want class %d with %q", change.ClassOf(err), text, class, part)
	}
	if strings.Contains(text, lab.StoreSecret) || strings.Contains(text, "hunter2") {
		t.Fatalf("a secret is in %q", text)
	}
}

func isWrite(r *http.Request) bool { return r.Method == http.MethodPut || r.Method == http.MethodPost }

// refuse answers in the store's own form.
func refuse(w http.ResponseWriter, r *http.Request, status int, code string) {
	_, _ = io.Copy(io.Discard, r.Body)
	w.Header().Set("x-ms-error-code", code)
	w.WriteHeader(status)
	if strings.Contains(r.URL.Path, "/storage/v1/") {
		_, _ = io.WriteString(w, `{"error": {"errors": [{"reason": "`+code+`"}]}}`)
	} else {
		_, _ = io.WriteString(w, "<Error><Code>"+code+"</Code></Error>")
	}
}

func row(s *change.Schema, op change.Op, cells ...any) *change.Batch {
	return tt.Append(change.NewBatch(s), op, cells...)
}

// try commits one batch.
func try(d *tt.Driver, b *change.Batch) error {
	txn := d.Begin()
	defer txn.Rollback()
	if err := txn.Write(d.T.Context(), b); err != nil {
		return err
	}
	return d.Commit(txn, b.Schema)
}
