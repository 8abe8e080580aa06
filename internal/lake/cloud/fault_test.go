package cloud_test

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/sas"
	"gocloud.dev/blob"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/deltalake"
	tt "github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/lab"
	"github.com/tailrace/tailrace/internal/lake/cloud"
)

func TestMissingBucket(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		r.url = strings.Replace(r.url, "//lake", "//absent", 1)
		requireFault(t, r.claim(), change.StopJob, "does not exist")
		if findings, err := r.open().Check(t.Context(), nil); err != nil || len(findings) != 1 || !strings.Contains(findings[0].Text, "does not exist") {
			t.Fatalf("Check gives %+v, %v", findings, err)
		}
	})
}

func TestDeniedAccess(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		deny := func(when func(*http.Request) bool) {
			r.Meddle(func(w http.ResponseWriter, q *http.Request, store http.Handler) {
				if when(q) {
					refuse(w, q, http.StatusForbidden, "AccessDenied")
				} else {
					store.ServeHTTP(w, q)
				}
			})
		}
		deny(isWrite)
		requireFault(t, r.claim(), change.StopJob, "refuses to write (403 AccessDenied)")
		deny(func(q *http.Request) bool { return q.Method == http.MethodDelete })
		requireFault(t, r.claim(), change.StopJob, "refuses to delete")

		r.Meddle(nil)
		d, s := r.drive(), tt.Table("t", 1, tt.Int)
		d.Load(s, row(s, change.Insert, 1))
		// A file that may not be read is not a lost one, which would start a reload.
		deny(func(q *http.Request) bool {
			return q.Method == http.MethodGet && strings.Contains(q.URL.Path, ".parquet")
		})
		requireFault(t, try(d, row(s, change.Delete, 1)), change.StopJob, "refuses to read")
	})
}

func TestThrottling(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		var refusals atomic.Int32
		r.Meddle(func(w http.ResponseWriter, q *http.Request, store http.Handler) {
			if n := refusals.Add(-1); n >= 0 {
				refuse(w, q, []int{http.StatusTooManyRequests, http.StatusServiceUnavailable}[n%2], "Busy")
			} else {
				store.ServeHTTP(w, q)
			}
		})
		b := r.bucket()
		refusals.Store(2)
		r.must(b.WriteAll(t.Context(), "a", noise(1), nil))
		refusals.Store(100)
		_, err := b.ReadAll(t.Context(), "a")
		requireFault(t, err, change.Passing, "failed to read")
		requireFault(t, b.WriteAll(t.Context(), "a", noise(1), nil), change.Passing, "failed to write")
	})
}

func TestLostOrCutDataFileAsksForAReload(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		d, s, b := r.drive(), tt.Table("t", 1, tt.Int), r.bucket()
		d.Load(s, row(s, change.Insert, 1))
		file, err := b.List(&blob.ListOptions{Prefix: "main/t/part-"}).Next(t.Context())
		r.must(err)
		for _, damage := range []func() error{
			func() error { return b.WriteAll(t.Context(), file.Key, []byte("PAR1"), nil) },
			func() error { return b.Delete(t.Context(), file.Key) },
		} {
			r.must(damage())
			if err := try(d, row(s, change.Delete, 1)); change.ClassOf(err) != change.Reload {
				t.Errorf("got %v, want a Reload fault", err)
			}
		}
	})
}

func TestUntrustedCertificate(t *testing.T) {
	r, server := only(t, "gs"), httptest.NewUnstartedServer(nil)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	r.settings["endpoint"] = server.URL
	requireFault(t, r.claim(), change.StopJob, "SSL_CERT_FILE")
}

func writeFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestS3Credentials(t *testing.T) {
	r := only(t, "s3")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
	requireFault(t, r.claim(), change.StopJob, "SignatureDoesNotMatch")
	r.settings["access_key_id"] = lab.StoreUser
	requireFault(t, r.claim(), change.Usage, "go together")
	r.settings["secret_access_key"] = lab.StoreSecret
	r.must(r.claim())

	t.Setenv("AWS_ACCESS_KEY_ID", "")
	t.Setenv("AWS_CONFIG_FILE", writeFile(t, "[profile lab]\nendpoint_url = "+r.Endpoint+"\naws_access_key_id = "+lab.StoreUser+
		"\naws_secret_access_key = "+lab.StoreSecret+"\n[profile program]\ncredential_process = echo hunter2\n"))
	r.settings = map[string]string{"endpoint": r.Endpoint}
	requireFault(t, r.claim(), change.StopJob, "no usable credentials")
	r.settings["profile"] = "program"
	requireFault(t, r.claim(), change.StopJob, "credential_process failed")
	r.settings = map[string]string{"profile": "lab"}
	r.must(r.claim())

	r.Meddle(func(w http.ResponseWriter, q *http.Request, _ http.Handler) {
		w.Header().Set("X-Amz-Bucket-Region", "eu-west-1")
		refuse(w, q, http.StatusMovedPermanently, "PermanentRedirect")
	})
	requireFault(t, r.claim(), change.StopJob, "region=eu-west-1")
}

func TestAzureCredentials(t *testing.T) {
	r := only(t, "abfss")
	t.Setenv("AZURE_STORAGE_KEY", "hunter22")
	requireFault(t, r.claim(), change.StopJob, "refuses to list (403")
	t.Setenv("AZURE_STORAGE_KEY", "hunter2")
	requireFault(t, r.claim(), change.StopJob, "not in base64")

	t.Setenv("AZURE_STORAGE_KEY", "")
	t.Setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName="+lab.StoreUser+";AccountKey="+lab.StoreSecret+";BlobEndpoint="+r.Endpoint+";")
	r.settings = nil
	r.must(r.claim())

	shared, err := container.NewSharedKeyCredential(lab.StoreUser, lab.StoreSecret)
	r.must(err)
	token, err := sas.BlobSignatureValues{ContainerName: "lake", Permissions: "rcwdl", ExpiryTime: time.Now().Add(time.Hour).UTC(), Version: "2021-08-06"}.SignWithSharedKey(shared)
	r.must(err)
	r.url, r.settings = r.store.NewFolder(), map[string]string{"sas_token": token.Encode()}
	r.must(r.claim())
	r.settings["sas_token"] = "sv=2021-08-06&sig=hunter2"
	requireFault(t, r.claim(), change.StopJob, "refuses to list")
	r.Meddle(func(http.ResponseWriter, *http.Request, http.Handler) { lab.HangUp() })
	requireFault(t, r.claim(), change.Passing, "cannot reach")
}

func TestGoogleCredentials(t *testing.T) {
	r := only(t, "gs")
	r.Meddle(func(w http.ResponseWriter, q *http.Request, store http.Handler) { // fake-gcs-server admits anyone
		if q.Header.Get("Authorization") == "Bearer "+lab.StoreSecret {
			store.ServeHTTP(w, q)
		} else {
			refuse(w, q, http.StatusUnauthorized, "required")
		}
	})
	t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", writeFile(t, `{"type": "service_account", "private_key": "hunter2"}`))
	requireFault(t, r.claim(), change.StopJob, "no usable credentials")
	r.settings["credentials_file"] = r.store.Env["GOOGLE_APPLICATION_CREDENTIALS"]
	r.must(r.claim())

	t.Setenv("STORAGE_EMULATOR_HOST", r.Endpoint)
	r.settings = nil
	requireFault(t, r.claim(), change.StopJob, "refuses to list (401")
}

func TestAddresses(t *testing.T) {
	for url, want := range map[string]string{
		"delta:s3://lake":                           "delta:s3://lake",
		"delta:S3://lake//a b/c/":                   "delta:s3://lake/a b/c",
		"delta:gs://my.lake/":                       "delta:gs://my.lake",
		"delta:abfss://c@a.dfs.core.windows.net/x/": "delta:abfss://c@a.dfs.core.windows.net/x",
	} {
		if got, err := deltalake.Kind.Address(url); got != want || err != nil {
			t.Errorf("the address of %s is %q, %v", url, got, err)
		}
	}
	for url, want := range map[string]string{
		"s3://id:hunter2@lake/x": "names no bucket", "s3://": "names no bucket", "s3://127.0.0.1:9000/lake": "names no bucket",
		"abfss://lake/x": "CONTAINER@ACCOUNT", "s3://lake?key=hunter2": "unknown setting", "ftp://a:hunter2@b": "no known object store",
		"gs://lake/a/../b": "not every store keeps", "gs://lake/a%20b": "not every store keeps",
	} {
		_, err := deltalake.Kind.Address("delta:" + url)
		requireFault(t, err, change.Usage, want)
	}
}

func TestBadSettings(t *testing.T) {
	for want, r := range map[string]*rig{
		"not a setting of gs://":   {url: "gs://lake", settings: map[string]string{"region": "x"}},
		"not a plain HTTP address": {url: "s3://lake", settings: map[string]string{"endpoint": "http://id:hunter2@127.0.0.1"}},
		"names a local folder":     {url: t.TempDir(), settings: map[string]string{"endpoint": "http://127.0.0.1"}},
	} {
		r.t = t
		requireFault(t, r.claim(), change.Usage, want)
	}
}

func FuzzParse(f *testing.F) {
	f.Add("s3://lake/a//b/")
	f.Add("abfss://c@a.dfs.core.windows.net/x")
	f.Fuzz(func(t *testing.T, text string) {
		if l, err := cloud.Parse(text); err == nil {
			if again, err := cloud.Parse(l.String()); again != l || err != nil {
				t.Fatalf("%q became %q, and then %q, %v", text, l, again, err)
			}
		}
	})
}
