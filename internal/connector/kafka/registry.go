package kafka

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

// registry is a Schema Registry with Confluent's REST API.
type registry struct {
	url, user, password string
	client              *http.Client
}

func newRegistry(s *settings) (*registry, error) {
	u, err := url.Parse(s.registryURL)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || strings.ContainsAny(s.registryURL, "@?#,") {
		return nil, usage("schema.registry.url is not the URL of one server, with no user or query").
			WithFix("write it as https://host:8081, and use schema.registry.username and schema.registry.password")
	}
	config, err := trusting("schema.registry.ssl.ca.location", s.registryCA)
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: config, IdleConnTimeout: time.Minute}
	return &registry{
		url: strings.TrimSuffix(s.registryURL, "/"), user: s.registryUser, password: s.registryPassword,
		client: &http.Client{Transport: transport, Timeout: 30 * time.Second},
	}, err
}

// register returns a schema's id. Registering one again changes nothing.
func (r *registry) register(ctx context.Context, subject, schema string) (uint32, error) {
	body, _ := json.Marshal(map[string]string{"schema": schema}) // of strings
	var answer struct {
		ID *uint32 `json:"id"`
	}
	err := r.call(ctx, http.MethodPost, "/subjects/"+url.PathEscape(subject)+"/versions", body, &answer, "register subject "+subject)
	if err != nil {
		return 0, err
	} else if answer.ID == nil {
		return 0, errNoRegistry
	}
	return *answer.ID, nil
}

var errNoRegistry = change.Faultf(change.StopJob, "the server at schema.registry.url does not answer as a Schema Registry").WithFix("check that URL")

func (r *registry) check(ctx context.Context) error {
	return r.call(ctx, http.MethodGet, "/subjects", nil, new([]string), "list subjects")
}

func (r *registry) call(ctx context.Context, method, path string, body []byte, answer any, what string) error {
	req, err := http.NewRequestWithContext(ctx, method, r.url+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/vnd.schemaregistry.v1+json")
	if r.user != "" || r.password != "" {
		req.SetBasicAuth(r.user, r.password)
	}
	resp, err := r.client.Do(req)
	if err != nil {
		return fault(errors.Unwrap(err), "connect to the Schema Registry")
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(io.LimitReader(resp.Body, 64<<20))
	if err != nil {
		return fault(err, "read the Schema Registry's answer")
	}
	if resp.StatusCode == http.StatusOK {
		if json.Unmarshal(data, answer) != nil {
			return errNoRegistry
		}
		return nil
	}
	var refusal struct {
		Message string `json:"message"`
	}
	_ = json.Unmarshal(data, &refusal) // a proxy's answer has none
	f := change.Faultf(change.Passing, "the Schema Registry would not %s: %d %s", what, resp.StatusCode, http.StatusText(resp.StatusCode))
	switch code := resp.StatusCode; {
	case code == http.StatusUnauthorized, code == http.StatusForbidden:
		f.Class, f.Fix = change.StopJob, "check schema.registry.username and schema.registry.password, and that user's rights"
	case code == http.StatusConflict, code == http.StatusUnprocessableEntity:
		f = change.Faultf(change.StopTable, "%w: %.500s", f.Err, refusal.Message).
			WithFix("relax the subject's compatibility level or mode, or delete the subject, and run again")
	case code < http.StatusInternalServerError && code != http.StatusRequestTimeout && code != http.StatusTooManyRequests:
		return errNoRegistry
	}
	return f
}
