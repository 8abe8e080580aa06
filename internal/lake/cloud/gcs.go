package cloud

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"cloud.google.com/go/storage"
	"github.com/googleapis/gax-go/v2"
	"gocloud.dev/blob/gcsblob"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/google"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"
)

const (
	gcsLogin  = "name a service account's key in GOOGLE_APPLICATION_CREDENTIALS, run gcloud auth application-default login, or give this machine a service account"
	gcsAccess = "check the credentials, and grant them roles/storage.objectUser on the bucket"
)

func openGCS(ctx context.Context, name string, settings map[string]string) (*client, error) {
	ctx = context.WithoutCancel(ctx) // tokens are renewed with it
	web := newHTTPClient()
	if os.Getenv("STORAGE_EMULATOR_HOST") == "" {
		tokens, err := gcsTokens(context.WithValue(ctx, oauth2.HTTPClient, &http.Client{Timeout: 30 * time.Second}), settings["credentials_file"])
		if err != nil {
			return nil, noCredentials(err, gcsLogin)
		}
		web.Transport = &oauth2.Transport{Source: tokens, Base: web.Transport}
	}
	// The HTTP client signs in, so the SDK need not look for credentials again.
	options := []option.ClientOption{option.WithHTTPClient(web), option.WithoutAuthentication(), storage.WithJSONReads(), storage.WithDisabledClientMetrics()}
	if endpoint := settings["endpoint"]; endpoint != "" {
		options = append(options, option.WithEndpoint(strings.TrimSuffix(endpoint, "/")+"/storage/v1/"))
	}
	api, err := storage.NewClient(ctx, options...)
	if err != nil {
		return nil, err
	}
	// By default it repeats reads for ever, and plain writes never. Ours are all safe to repeat.
	api.SetRetry(storage.WithPolicy(storage.RetryAlways), storage.WithMaxAttempts(attempts),
		storage.WithBackoff(gax.Backoff{Initial: 500 * time.Millisecond, Max: maxBackoff}), storage.WithErrorFunc(gcsRepeats))
	b, err := gcsblob.OpenBucket(ctx, nil, name, &gcsblob.Options{Client: api})
	return &client{Bucket: b, reply: gcsReply, access: gcsAccess, beforeWrite: limitUpload}, err
}

func gcsRepeats(err error) bool { return storage.ShouldRetry(err) || errors.Is(err, io.EOF) }

// limitUpload counts an upload's failures, because the SDK's own limit does not cover uploads.
func limitUpload(as func(any) bool, _ int) {
	var object **storage.ObjectHandle
	var failures atomic.Int32
	if as(&object) {
		*object = (*object).Retryer(storage.WithErrorFunc(func(err error) bool { return gcsRepeats(err) && failures.Add(1) < attempts }))
	}
}

func gcsTokens(ctx context.Context, file string) (oauth2.TokenSource, error) {
	found, err := gcsCredentials(ctx, file)
	if err != nil {
		return nil, err
	}
	_, err = found.TokenSource.Token()
	return found.TokenSource, err
}

func gcsCredentials(ctx context.Context, file string) (*google.Credentials, error) {
	const scope = "https://www.googleapis.com/auth/cloud-platform" // federated identities take no narrower one
	if file == "" {
		return google.FindDefaultCredentials(ctx, scope)
	}
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, errors.New("credentials_file cannot be read") // it may be the key itself, given by mistake
	}
	return google.CredentialsFromJSONWithType(ctx, data, google.ServiceAccount, scope)
}

func gcsReply(err error) (r reply) {
	if errors.Is(err, storage.ErrObjectNotExist) || errors.Is(err, storage.ErrBucketNotExist) {
		r.status = http.StatusNotFound
	}
	if e, ok := errors.AsType[*googleapi.Error](err); ok {
		if r.status, r.message = e.Code, e.Message; len(e.Errors) > 0 {
			r.code = e.Errors[0].Reason
		}
		if strings.Contains(e.Message+e.Body, "specified bucket does not exist") {
			r.code = noBucket
		}
	}
	return r
}
