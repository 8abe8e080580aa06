package lab

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// Schemes names the object stores: MinIO, Azurite and fake-gcs-server.
var Schemes = []string{"s3", "abfss", "gs"}

// The one account of each object store. The secret is also Azurite's key, and so is in base64.
const (
	StoreUser   = "tailrace"
	StoreSecret = "c2VjcmV0LW9mLXRoZS1sYWJz"
)

// ObjectStore is a server with one bucket, named lake.
type ObjectStore struct {
	Scheme string
	// Endpoint is the server's own address, with the account in Azurite's.
	Endpoint string
	// Env holds the variables that give an SDK the account, and keep it from
	// reading the user's files or asking any metadata service for another.
	Env map[string]string
}

// SharedStore returns the test binary's one server for a scheme.
func SharedStore(t testing.TB, scheme string) *ObjectStore {
	t.Helper()
	requireMain(t)
	shared.Lock()
	defer shared.Unlock()
	if stores[scheme] == nil {
		stores[scheme] = startStore(t, scheme)
	}
	return stores[scheme]
}

// stores is guarded by shared.
var stores = map[string]*ObjectStore{}

func startStore(t testing.TB, scheme string) *ObjectStore {
	t.Helper()
	dir, err := os.MkdirTemp("", "tailrace-store-")
	must(t, err)
	var server *Process
	shared.releases = append(shared.releases, func() {
		if server != nil {
			server.Stop(os.Kill)
		}
		_ = os.RemoveAll(dir)
	})
	port := fmt.Sprint(freePort(t))
	s := &ObjectStore{Scheme: scheme, Endpoint: "http://127.0.0.1:" + port}
	var cmd *exec.Cmd
	var ready func() (*http.Response, error)
	switch scheme {
	case "s3":
		must(t, os.MkdirAll(filepath.Join(dir, "data", "lake"), 0o700))
		cmd = exec.Command(Program(t, "minio", "minio"), "server", "--quiet", "--address", "127.0.0.1:"+port, "--certs-dir", dir, "data")
		cmd.Env = []string{"MINIO_ROOT_USER=" + StoreUser, "MINIO_ROOT_PASSWORD=" + StoreSecret, "MINIO_UPDATE=off", "MINIO_CALLHOME_ENABLE=off", "MINIO_BROWSER=off", "CI=true"}
		ready = func() (*http.Response, error) { return http.Get(s.Endpoint + "/minio/health/cluster") }
		s.Env = map[string]string{
			"AWS_ACCESS_KEY_ID": StoreUser, "AWS_SECRET_ACCESS_KEY": StoreSecret, "AWS_SESSION_TOKEN": "", "AWS_PROFILE": "", "AWS_REGION": "us-east-1",
			"AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull, "AWS_WEB_IDENTITY_TOKEN_FILE": "",
			"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "", "AWS_CONTAINER_CREDENTIALS_FULL_URI": "",
		}
	case "abfss":
		cmd = exec.Command(Program(t, "azurite", "azurite-blob"), "--silent", "--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence", "--blobHost", "127.0.0.1", "--blobPort", port)
		cmd.Env = []string{"AZURITE_ACCOUNTS=" + StoreUser + ":" + StoreSecret}
		s.Endpoint += "/" + StoreUser
		ready = func() (*http.Response, error) {
			r, err := http.NewRequest(http.MethodPut, s.Endpoint+"/lake?restype=container", nil)
			must(t, err)
			r.Header.Set("x-ms-version", "2023-11-03")
			r.Header.Set("x-ms-date", time.Now().UTC().Format(http.TimeFormat))
			SignAzure(r)
			return http.DefaultClient.Do(r)
		}
		s.Env = map[string]string{
			"AZURE_STORAGE_ACCOUNT": StoreUser, "AZURE_STORAGE_KEY": StoreSecret, "AZURE_STORAGE_SAS_TOKEN": "", "AZURE_STORAGE_CONNECTION_STRING": "",
			"AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential", "AZURE_TENANT_ID": "",
		}
	case "gs":
		cmd = exec.Command(Program(t, "fake-gcs", "fake-gcs-server"), "-scheme", "http", "-host", "127.0.0.1", "-port", port, "-external-url", s.Endpoint, "-backend", "memory", "-log-level", "error")
		ready = func() (*http.Response, error) {
			return http.Post(s.Endpoint+"/storage/v1/b", "application/json", strings.NewReader(`{"name": "lake"}`))
		}
		s.Env = googleAccount(t, dir)
	}
	s.Env["AWS_EC2_METADATA_DISABLED"] = "true"
	log, err := os.Create(filepath.Join(dir, "log"))
	must(t, err)
	defer log.Close()
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.Env = dir, log, log, append(cmd.Env, "HOME="+dir, "PATH="+os.Getenv("PATH"))
	server = StartProcess(t, cmd)
	for deadline := time.Now().Add(2 * time.Minute); !server.Exited() && time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if reply, err := ready(); err == nil && reply.Body.Close() == nil && reply.StatusCode < 300 {
			return s
		}
	}
	text, _ := os.ReadFile(log.Name())
	t.Fatalf("%s did not start:\n%s", cmd.Path, text)
	return nil
}

// googleAccount makes a service account whose tokens come from a server on loopback.
func googleAccount(t testing.TB, dir string) map[string]string {
	t.Helper()
	tokens := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/token" {
			http.NotFound(w, r)
			return
		}
		_, _ = io.WriteString(w, `{"access_token": "`+StoreSecret+`", "token_type": "Bearer", "expires_in": 3600}`)
	}))
	shared.releases = append(shared.releases, tokens.Close)
	key, err := rsa.GenerateKey(rand.Reader, 1024)
	must(t, err)
	account, err := json.Marshal(map[string]string{
		"type": "service_account", "client_email": StoreUser + "@example.com", "token_uri": tokens.URL + "/token",
		"private_key": string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})),
	})
	must(t, err)
	file := filepath.Join(dir, "account.json")
	must(t, os.WriteFile(file, account, 0o600))
	return map[string]string{"GOOGLE_APPLICATION_CREDENTIALS": file, "GCE_METADATA_HOST": tokens.Listener.Addr().String(), "STORAGE_EMULATOR_HOST": ""}
}

// SignAzure signs a request that has no condition and no range with the account's key.
func SignAzure(r *http.Request) {
	length := ""
	if r.ContentLength > 0 {
		length = fmt.Sprint(r.ContentLength)
	}
	lines := []string{r.Method, "", "", length, r.Header.Get("Content-MD5"), r.Header.Get("Content-Type"), "", "", "", "", "", ""}
	for _, name := range slices.Sorted(maps.Keys(r.Header)) {
		if lower := strings.ToLower(name); strings.HasPrefix(lower, "x-ms-") {
			lines = append(lines, lower+":"+r.Header.Get(name))
		}
	}
	lines = append(lines, "/"+StoreUser+r.URL.EscapedPath())
	for _, name := range slices.Sorted(maps.Keys(r.URL.Query())) {
		lines = append(lines, name+":"+r.URL.Query().Get(name))
	}
	key, _ := base64.StdEncoding.DecodeString(StoreSecret)
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(strings.Join(lines, "\n")))
	r.Header.Set("Authorization", "SharedKey "+StoreUser+":"+base64.StdEncoding.EncodeToString(mac.Sum(nil)))
}

// Setenv sets Env for the rest of a test.
func (s *ObjectStore) Setenv(t testing.TB) {
	for name, value := range s.Env {
		t.Setenv(name, value)
	}
}

// NewFolder returns the URL of a folder that nothing has used.
func (s *ObjectStore) NewFolder() string {
	host := "lake"
	if s.Scheme == "abfss" {
		host += "@" + StoreUser + ".dfs.core.windows.net"
	}
	return s.Scheme + "://" + host + "/" + strings.ToLower(rand.Text())
}

// Readable returns what this package's Delta functions take for a table in the store.
// deltalake reads MinIO and Azurite itself. It needs an API that fake-gcs-server lacks, and so gets a copy.
func (s *ObjectStore) Readable(t testing.TB, table string) string {
	t.Helper()
	options := map[string]string{"endpoint": s.Endpoint, "allow_http": "true"}
	switch s.Scheme {
	case "s3":
		options["access_key_id"], options["secret_access_key"], options["region"] = StoreUser, StoreSecret, "us-east-1"
	case "abfss":
		options["account_key"] = StoreSecret
	default:
		return s.download(t, strings.TrimPrefix(table, "gs://lake/")+"/")
	}
	text, err := json.Marshal(map[string]any{"table_uri": table, "storage_options": options})
	must(t, err)
	return string(text)
}

func (s *ObjectStore) download(t testing.TB, prefix string) string {
	t.Helper()
	get := func(path string) []byte {
		reply, err := http.Get(s.Endpoint + "/storage/v1/b/lake/o" + path)
		must(t, err)
		defer reply.Body.Close()
		data, err := io.ReadAll(reply.Body)
		if must(t, err); reply.StatusCode != http.StatusOK {
			t.Fatalf("%s: %s", path, reply.Status)
		}
		return data
	}
	var listing struct{ Items []struct{ Name string } }
	must(t, json.Unmarshal(get("?maxResults=100000&prefix="+url.QueryEscape(prefix)), &listing))
	dir := t.TempDir()
	for _, item := range listing.Items {
		path := filepath.Join(dir, strings.TrimPrefix(item.Name, prefix))
		must(t, os.MkdirAll(filepath.Dir(path), 0o700))
		must(t, os.WriteFile(path, get("/"+url.PathEscape(item.Name)+"?alt=media"), 0o600))
	}
	return dir
}
