package cloud_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lab"
)

var ifAbsent = &blob.WriterOptions{IfNotExist: true}

func noise(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func TestConditionHoldsAtAnySize(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		b := r.bucket()
		for key, data := range map[string][]byte{"empty": nil, "small": noise(10), "large": noise(17 << 20)} {
			r.Requests()
			r.must(b.WriteAll(t.Context(), key, data, ifAbsent))
			if requests := r.Requests(); len(requests) != 1 {
				t.Errorf("%s took %q", key, requests)
			}
			// Equal content does not make another writer's file ours.
			for _, other := range [][]byte{data, append(data, 1)} {
				if err := b.WriteAll(t.Context(), key, other, ifAbsent); gcerrors.Code(err) != gcerrors.FailedPrecondition {
					t.Errorf("writing %s again gives %v", key, err)
				}
			}
			if got, err := b.ReadAll(t.Context(), key); err != nil || !bytes.Equal(got, data) {
				t.Errorf("%s has %d bytes, want %d: %v", key, len(got), len(data), err)
			}
		}
	})
}

// S3 may fail both of two writes that overlap, so its 409 shows no winner.
func TestOverlappingWritesOnS3(t *testing.T) {
	r := only(t, "s3")
	var conflicts atomic.Int32
	r.Meddle(func(w http.ResponseWriter, q *http.Request, store http.Handler) {
		if isWrite(q) && conflicts.Add(-1) >= 0 {
			refuse(w, q, http.StatusConflict, "ConditionalRequestConflict")
		} else {
			store.ServeHTTP(w, q)
		}
	})
	b := r.bucket()
	conflicts.Store(100)
	err := b.WriteAll(t.Context(), "a", noise(1), ifAbsent)
	if requireFault(t, err, change.Passing, "got in the way"); gcerrors.Code(err) == gcerrors.FailedPrecondition {
		t.Fatal("a file that does not exist counts as taken")
	}
	conflicts.Store(1)
	r.must(b.WriteAll(t.Context(), "a", noise(1), ifAbsent))
}

func TestLargeFilesGoInPartsAndTakeTurns(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		var sent atomic.Int64
		r.Meddle(func(w http.ResponseWriter, q *http.Request, store http.Handler) {
			if sent.Add(q.ContentLength); q.ContentLength > 6<<20 {
				t.Errorf("a request has %d bytes", q.ContentLength)
			}
			store.ServeHTTP(w, q)
		})
		b, data := r.bucket(), noise(32<<20+1)
		w, err := b.NewWriter(t.Context(), "large", nil)
		r.must(err)
		for piece := range slices.Chunk(data, 256<<10) {
			_, err := w.Write(piece)
			r.must(err)
		}
		if held := int64(len(data)) - sent.Load(); held > 25<<20 {
			t.Errorf("the upload holds %d bytes", held)
		}
		brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		if err := b.WriteAll(brief, "second", data[:2<<20], nil); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a second upload did not wait: %v", err)
		}
		r.must(b.WriteAll(t.Context(), "small", data[:100], nil), w.Close())
		if got, err := b.ReadAll(t.Context(), "large"); err != nil || !bytes.Equal(got, data) {
			t.Errorf("read %d other bytes: %v", len(got), err)
		}
	})
}

func TestCancelledUploadStoresNothing(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		b := r.bucket()
		for _, size := range []int{1000, 2 << 20, 11 << 20} {
			ctx, cancel := context.WithCancel(t.Context())
			w, err := b.NewWriter(ctx, "a", nil)
			r.must(err)
			_, err = w.Write(noise(size))
			r.must(err)
			if cancel(); w.Close() == nil {
				t.Errorf("a cancelled upload of %d bytes succeeded", size)
			}
		}
		aborted := slices.ContainsFunc(r.Requests(), func(q string) bool { return strings.HasPrefix(q, "DELETE") && strings.Contains(q, "uploadId") })
		if r.requireEmpty(); r.store.Scheme == "s3" && !aborted {
			t.Error("the parts were left behind")
		}
	})
}

func TestStoreThatIgnoresTheConditionIsRefused(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		if findings, err := r.open().Check(t.Context(), nil); err != nil || len(findings) > 0 {
			t.Fatalf("a sound store gives %+v, %v", findings, err)
		}
		r.requireEmpty()
		r.Meddle(func(w http.ResponseWriter, q *http.Request, store http.Handler) {
			if isWrite(q) {
				stripCondition(t, q, r.store.Scheme)
			}
			store.ServeHTTP(w, q)
		})
		requireFault(t, r.claim(), change.StopJob, "only if absent")
		if findings, err := r.open().Check(t.Context(), nil); err != nil || len(findings) != 1 || !findings[0].Blocking {
			t.Fatalf("Check gives %+v, %v", findings, err)
		}
		r.requireEmpty()
	})
}

// stripCondition signs the request again, as a gateway would.
func stripCondition(t *testing.T, q *http.Request, scheme string) {
	q.Header.Del("If-None-Match")
	switch scheme {
	case "s3":
		account := aws.Credentials{AccessKeyID: lab.StoreUser, SecretAccessKey: lab.StoreSecret}
		if err := v4.NewSigner().SignHTTP(q.Context(), account, q, q.Header.Get("X-Amz-Content-Sha256"), "s3", "us-east-1", time.Now()); err != nil {
			t.Error(err)
		}
	case "abfss":
		lab.SignAzure(q)
	default:
		q.URL.RawQuery = strings.Replace(q.URL.RawQuery, "ifGenerationMatch=0&", "", 1)
	}
}
