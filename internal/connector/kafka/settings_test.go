package kafka

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"math/big"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/youmark/pkcs8"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// secret stands for every password.
const secret = "zebra"

func expectNoSecret(t *testing.T, err error) {
	t.Helper()
	if text := fmt.Sprint(err, change.FixOf(err)); strings.Contains(text, secret) {
		t.Fatalf("%q holds a secret", text)
	}
}

func TestAddress(t *testing.T) {
	got, err := Kind.Address("kafka://B:9093,a,[::1]/")
	equal(t, "kafka://[::1]:9092,a:9092,b:9093 <nil>", fmt.Sprint(got, " ", err))
	for url, want := range map[string]string{
		"kafka://":                     "list of brokers",
		"kafka:host":                   "list of brokers",
		"kafka://a:9092/topic":         "list of brokers",
		"kafka://a,,b":                 "list of brokers",
		"kafka://app:zebra":            "list of brokers",
		"kafka://app:zebra@a":          "sasl.password",
		"kafka://a?ack=1":              `did you mean "acks"?`,
		"kafka://a?sasl.pasword=zebra": `did you mean "sasl.password"?`,
		"kafka://a?batch.size=1":       `unknown Kafka setting "batch.size"`,
		"kafka://a?zebra":              "%26",
	} {
		_, err := Kind.Address(url)
		expectFault(t, err, change.Usage, want)
		expectNoSecret(t, err)
	}
}

func FuzzURL(f *testing.F) {
	f.Add("kafka://a:1,[::1]?acks=1")
	f.Fuzz(func(t *testing.T, url string) {
		if address, err := Kind.Address(url); err == nil {
			again, _ := Kind.Address(address)
			equal(t, address, again)
		}
	})
}

func TestWrongSettings(t *testing.T) {
	for _, c := range []struct {
		settings options
		want     string
	}{
		{options{"acks": "2"}, "all, -1, 1, 0"},
		{options{"linger.ms": "5ms"}, "from 0 to 60000"},
		{options{"lingerms": "5"}, `"linger.ms"`},
		{options{"topic": "a b"}, "letters"},
		{options{"topic": "_tailrace.test"}, "_tailrace"},
		{options{"format": "avro"}, "schema.registry.url"},
		{options{"format": "avro", "schema.registry.url": "https://app:zebra@127.0.0.1"}, "schema.registry.password"},
		{options{"schema.registry.url": "http://127.0.0.1"}, "format=avro"},
		{options{"format": "json", "schemas.enable": "true"}, "schemas.enable"},
		{options{"sasl.password": secret}, "sasl.username"},
		{options{"sasl.mechanism": secret}, "SCRAM-SHA-512"},
		{options{"sasl.username": "app", "sasl.password": secret, "security.protocol": "SSL"}, "would ignore"},
		{options{"ssl.key.password": secret}, "ssl.key.location"},
		{options{"ssl.ca.location": secret}, "cannot read the file of ssl.ca.location"},
	} {
		_, err := Kind.OpenTarget(t.Context(), connector.Config{URL: "kafka://127.0.0.1:1", Pipeline: "p", Settings: c.settings})
		expectFault(t, err, change.Usage, c.want)
		expectNoSecret(t, err)
	}
}

func TestProducerSettings(t *testing.T) {
	for name := range codecs {
		b := newBroker(t, options{
			"compression.type": name, "client.id": "mine", "linger.ms": "60000", "request.timeout.ms": "5000", "retry.backoff.ms": "10", "buffer.memory": "1048576", "delivery.timeout.ms": "30000",
			"max.request.size": "2000", "connections.max.idle.ms": "9000", "metadata.max.age.ms": "9000", "socket.connection.setup.timeout.ms": "9000",
		})
		d := b.drive()
		d.Apply(many(pets, 0, 3000)) // more than the buffer holds
		equal(t, 3000, len(b.consume(petsTopic)))
		expectFault(t, attempt(d, rows(pets, 1, strings.Repeat("x", 2000))), change.StopTable, "takes 2000")
	}
}

// authority is a CA whose one certificate also serves the brokers and the client.
type authority struct {
	t    *testing.T
	key  *ecdsa.PrivateKey
	der  []byte
	path string
}

func newAuthority(t *testing.T) *authority {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	self := &x509.Certificate{
		SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	self.Subject.CommonName = "test"
	der, signErr := x509.CreateCertificate(rand.Reader, self, self, key.Public(), key)
	a := &authority{t: t, key: key, der: der}
	a.path = a.file(&pem.Block{Type: "CERTIFICATE", Bytes: der}, err, signErr)
	return a
}

func (a *authority) file(block *pem.Block, errs ...error) string {
	path := filepath.Join(a.t.TempDir(), "file.pem")
	if err := errors.Join(errs...); err != nil || os.WriteFile(path, pem.EncodeToMemory(block), 0o600) != nil {
		a.t.Fatal("no PEM file: ", err)
	}
	return path
}

func (a *authority) listener(clients tls.ClientAuthType) kfake.Opt {
	config, _ := trusting("", a.path)
	return kfake.TLS(&tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{a.der}, PrivateKey: a.key}}, ClientAuth: clients, ClientCAs: config.RootCAs})
}

// refused returns the error of a first look at the brokers.
func (b *broker) refused(settings options) error {
	opened, err := Kind.OpenTarget(b.t.Context(), b.config("test", settings))
	if err == nil {
		defer opened.Close()
		_, err = opened.Record(b.t.Context())
	}
	expectNoSecret(b.t, err)
	return err
}

func TestClientCertificates(t *testing.T) {
	t.Parallel()
	a := newAuthority(t)
	b := newBroker(t, nil, a.listener(tls.RequireAndVerifyClientCert))
	der, err := pkcs8.MarshalPrivateKey(a.key, []byte(secret), nil)
	modern := a.file(&pem.Block{Type: "ENCRYPTED PRIVATE KEY", Bytes: der}, err)
	der, err = x509.MarshalECPrivateKey(a.key)
	plain := a.file(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}, err)
	legacy := a.file(x509.EncryptPEMBlock(rand.Reader, "EC PRIVATE KEY", der, []byte(secret), x509.PEMCipherAES256)) //nolint:staticcheck // such keys are about
	with := func(key, password string) options {
		return options{"ssl.ca.location": a.path, "ssl.certificate.location": a.path, "ssl.key.location": key, "ssl.key.password": password}
	}
	d := b.drive(with(plain, ""))
	for i, key := range []string{modern, legacy} {
		d.Use(b.open(with(key, secret)))
		d.Apply(rows(pets, i, "Rex"))
		expectFault(t, b.refused(with(key, secret+"s")), change.Usage, "ssl.key.password")
	}
	equal(t, 2, len(b.consume(petsTopic, "-X", "security.protocol=SSL", "-X", "ssl.ca.location="+a.path,
		"-X", "ssl.certificate.location="+a.path, "-X", "ssl.key.location="+modern, "-X", "ssl.key.password="+secret)))

	expectFault(t, b.refused(options{"ssl.ca.location": newAuthority(t).path}), change.StopJob, "ssl.ca.location")
	expectFault(t, b.refused(options{"ssl.ca.location": a.path}), change.StopJob, "ssl.certificate.location")
	expectFault(t, b.refused(nil), change.Passing, "security.protocol")
}

func TestSASL(t *testing.T) {
	for _, mechanism := range []string{"PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"} {
		t.Run(mechanism, func(t *testing.T) {
			t.Parallel()
			a, login := newAuthority(t), options{"sasl.mechanism": mechanism, "sasl.username": "app", "sasl.password": secret}
			server := []kfake.Opt{kfake.EnableSASL(), kfake.Superuser(mechanism, "app", secret)}
			d := newBroker(t, login, append(server, a.listener(tls.NoClientCert))...).drive(options{"ssl.ca.location": a.path})
			d.Apply(rows(pets, 1, "Rex"))
			d.Check(pets)

			// Without TLS, the password is sent only if that is asked for.
			b := newBroker(t, login, server...)
			if b.refused(options{"socket.connection.setup.timeout.ms": "100"}) == nil {
				t.Fatal("the password went in the clear")
			}
			b.drive(options{"security.protocol": "sasl_plaintext"}).Apply(rows(pets, 1, "Rex"))

			// kfake hangs up at a wrong password, where a broker answers.
			wrong := options{"security.protocol": "SASL_PLAINTEXT", "sasl.password": secret + "s", "retry.backoff.ms": "1"}
			expectFault(t, b.refused(wrong), change.Passing, "sasl settings")
			b.ControlKey(int16(kmsg.SASLAuthenticate), func(req kmsg.Request) (kmsg.Response, error, bool) {
				b.KeepControl()
				resp := req.ResponseKind().(*kmsg.SASLAuthenticateResponse)
				resp.ErrorCode = kerr.SaslAuthenticationFailed.Code
				return resp, nil, true
			})
			expectFault(t, b.refused(wrong), change.StopJob, "sasl.password")
		})
	}
}
