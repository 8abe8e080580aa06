package cloud

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"gocloud.dev/gcerrors"

	"github.com/tailrace/tailrace/internal/change"
)

var (
	errMissing = errors.New("there is no such file")
	errTaken   = errors.New("the file already exists")
)

// reply is a store's answer to a request that failed.
type reply struct {
	status        int
	code, message string
	// region is the bucket's, if that is not where the request went.
	region string
}

func (r reply) String() string {
	text := strings.TrimSpace(fmt.Sprint(r.status, " ", r.code))
	// What a store says of credentials may quote them.
	if r.message != "" && r.status != http.StatusUnauthorized && r.status != http.StatusForbidden {
		text += ": " + r.message
	}
	return text
}

// passing reports whether the same request may succeed later.
func (r reply) passing() bool {
	const clientClosed = 499
	return r.status < 300 || r.status >= 500 && r.status != http.StatusNotImplemented ||
		slices.Contains([]int{http.StatusNotFound, http.StatusRequestTimeout, http.StatusTooManyRequests, clientClosed, http.StatusGone}, r.status) ||
		slices.Contains([]string{"RequestTimeout", "IncompleteBody", "BadDigest", "OperationAborted", "InvalidBlockList", "rateLimitExceeded", "userRateLimitExceeded"}, r.code)
}

type action string

const (
	reading  action = "read"
	listing  action = "list"
	writing  action = "write"
	deleting action = "delete"
)

// explain returns an error that holds nothing of the driver's. The drivers report
// a missing bucket, a refusal (GCS) and a failed DNS look-up (Azure) as a missing
// file, which a lake would take for lost data; and a request's URL may hold a token.
func (b *bucket) explain(ctx context.Context, a action, err error) error {
	if err == nil {
		return nil
	} else if ctx.Err() != nil {
		return ctx.Err()
	}
	r, where := b.reply(err), b.location
	notFound := r.status == http.StatusNotFound
	switch {
	case r.status == 0:
		return b.unreachable(err)
	case notFound && (a == listing || r.code == noBucket):
		return change.Faultf(change.StopJob, "the bucket of %s does not exist", where).WithFix("create it, or correct the URL or the endpoint")
	case notFound && a != writing:
		return errMissing
	case a == writing && (r.status == http.StatusPreconditionFailed || r.code == "BlobAlreadyExists" || r.code == writeRace):
		return errTaken
	case r.passing():
		return fmt.Errorf("%s failed to %s (%s)", where, a, r)
	}
	f := change.Faultf(change.StopJob, "%s refuses to %s (%s)", where, a, r)
	switch {
	case r.region != "":
		return f.WithFix("add region=%s to the URL", r.region)
	case r.status == http.StatusNotImplemented && a == writing:
		return f.WithFix(conditionFix)
	default:
		return f.WithFix("%s", b.access)
	}
}

// noBucket is S3's code, which the other stores' are turned into.
const noBucket = "NoSuchBucket"

func (b *bucket) unreachable(err error) error {
	if u, ok := errors.AsType[*url.Error](err); ok {
		err = u.Err
	}
	text := queries.ReplaceAllString(err.Error(), "")
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return change.Faultf(change.StopJob, "cannot trust %s: %s", b.location, text).
			WithFix("correct the endpoint, or name its certificate authority in SSL_CERT_FILE")
	}
	return fmt.Errorf("cannot reach %s: %s", b.location, text)
}

var queries = regexp.MustCompile(`\?[^\s"]+`)

func (b *bucket) ErrorCode(err error) gcerrors.ErrorCode {
	switch {
	case errors.Is(err, errMissing):
		return gcerrors.NotFound
	case errors.Is(err, errTaken):
		return gcerrors.FailedPrecondition
	default:
		return gcerrors.Unknown
	}
}

func noCredentials(cause error, fix string) error {
	return change.Faultf(change.StopJob, "found no usable credentials for the object store: %w", cause).WithFix("%s", fix)
}
