package cloud

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/credentials/processcreds"
	"github.com/aws/aws-sdk-go-v2/feature/s3/transfermanager"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/logging"
	"gocloud.dev/blob/s3blob"

	"github.com/tailrace/tailrace/internal/change"
)

const (
	s3Login  = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, name a profile, or give this machine a role"
	s3Access = "check the credentials, and allow them s3:ListBucket on the bucket and s3:GetObject, s3:PutObject, s3:DeleteObject and s3:AbortMultipartUpload in the folder"
	// writeRace means that another conditional write was under way. Either, or neither, may win.
	writeRace = "ConditionalRequestConflict"
)

func openS3(ctx context.Context, name string, settings map[string]string) (*client, error) {
	options := []func(*config.LoadOptions) error{
		config.WithRegion(settings["region"]), config.WithDefaultRegion("us-east-1"), config.WithSharedConfigProfile(settings["profile"]),
		config.WithHTTPClient(awshttp.NewBuildableClient().WithTransportOptions(tune)), config.WithLogger(logging.Nop{}),
	}
	if id, secret := settings["access_key_id"], settings["secret_access_key"]; (id == "") != (secret == "") {
		return nil, change.Faultf(change.Usage, "access_key_id and secret_access_key go together").WithFix("give both, or neither")
	} else if id != "" {
		options = append(options, config.WithCredentialsProvider(credentials.NewStaticCredentialsProvider(id, secret, "")))
	}
	cfg, err := config.LoadDefaultConfig(ctx, options...)
	if err == nil {
		cfg.Credentials = awsLogin{cfg.Credentials}
		_, err = cfg.Credentials.Retrieve(ctx)
	}
	if err != nil {
		return nil, noCredentials(err, s3Login)
	}
	api := s3.NewFromConfig(cfg, func(o *s3.Options) {
		if endpoint := settings["endpoint"]; endpoint != "" {
			o.BaseEndpoint = &endpoint
		}
		o.UsePathStyle = o.BaseEndpoint != nil
		o.Retryer = retry.AddWithErrorCodes(retry.NewStandard(func(o *retry.StandardOptions) {
			o.MaxAttempts, o.MaxBackoff, o.RateLimiter = attempts, maxBackoff, ratelimit.None
			o.Retryables = append(o.Retryables, retry.RetryableHTTPStatusCode{Codes: map[int]struct{}{http.StatusTooManyRequests: {}}})
		}), writeRace)
	})
	b, err := s3blob.OpenBucket(ctx, api, name, nil)
	return &client{
		Bucket: b, access: s3Access,
		reply: func(err error) reply { return s3Reply(err, cfg.Region) },
		// The driver's uploader holds 16 MiB before its first part, and leaves the parts of a cancelled upload behind.
		beforeWrite: func(as func(any) bool, partBytes int) {
			var uploader *transfermanager.Client
			if as(&uploader) {
				*uploader = *transfermanager.New(api, func(o *transfermanager.Options) {
					o.PartSizeBytes, o.MultipartUploadThreshold, o.Concurrency = int64(partBytes), int64(partBytes), partsInFlight
					o.RequestChecksumCalculation, o.FailTimeout = cfg.RequestChecksumCalculation, 5*time.Second
				})
			}
		},
		// The driver would first ask whether the file exists.
		remove: func(ctx context.Context, key string) error {
			_, err := api.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: &name, Key: &key})
			return err
		},
	}, err
}

// awsLogin keeps the reply of a service that gives credentials from being taken for the store's.
type awsLogin struct{ provider aws.CredentialsProvider }

func (l awsLogin) Retrieve(ctx context.Context) (aws.Credentials, error) {
	c, err := l.provider.Retrieve(ctx)
	if _, ok := errors.AsType[*processcreds.ProviderError](err); ok { // it may quote the program's output
		return c, errors.New("the profile's credential_process failed")
	} else if err != nil {
		return c, errors.New(err.Error())
	}
	return c, nil
}

func s3Reply(err error, region string) (r reply) {
	if e, ok := errors.AsType[*awshttp.ResponseError](err); ok {
		r.status = e.HTTPStatusCode()
		if actual := cmp.Or(e.Response.Header.Get("X-Amz-Bucket-Region"), region); actual != region {
			r.region = actual
		}
	}
	if e, ok := errors.AsType[smithy.APIError](err); ok {
		r.code, r.message = e.ErrorCode(), e.ErrorMessage()
	}
	return r
}
