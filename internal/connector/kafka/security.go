package kafka

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"os"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
	"github.com/youmark/pkcs8"
)

// secure adds TLS and SASL to the client's options. Unless the protocol says so, no password travels in the clear.
func (s *settings) secure() error {
	hasSASL, hasTLS := s.mechanism+s.user+s.password != "", s.ca+s.certificate+s.key+s.keyPassword != ""
	useSASL, useTLS := hasSASL, hasSASL || hasTLS
	if s.protocol != "" {
		useSASL, useTLS = strings.HasPrefix(s.protocol, "SASL"), strings.HasSuffix(s.protocol, "SSL")
	}
	switch {
	case hasSASL && !useSASL, hasTLS && !useTLS:
		return usage("security.protocol %s would ignore the sasl or ssl settings", s.protocol).WithFix("drop security.protocol, or those settings")
	case useSASL && (s.user == "" || s.password == ""):
		return usage("SASL needs a user and a password").WithFix("set sasl.username and sasl.password")
	case (s.certificate == "") != (s.key == ""), s.keyPassword != "" && s.key == "":
		return usage("a client certificate and its key go together").WithFix("set both ssl.certificate.location and ssl.key.location")
	}
	if useSASL {
		s.clientOptions = append(s.clientOptions, kgo.SASL(s.saslMechanism()))
	}
	if !useTLS {
		return nil
	}
	config, err := trusting("ssl.ca.location", s.ca)
	if err == nil && s.key != "" {
		config.Certificates = make([]tls.Certificate, 1)
		config.Certificates[0], err = s.clientCertificate()
	}
	s.clientOptions = append(s.clientOptions, kgo.DialTLSConfig(config))
	return err
}

func (s *settings) saslMechanism() sasl.Mechanism {
	switch auth := (scram.Auth{User: s.user, Pass: s.password}); s.mechanism {
	case "SCRAM-SHA-256":
		return auth.AsSha256Mechanism()
	case "SCRAM-SHA-512":
		return auth.AsSha512Mechanism()
	}
	return plain.Auth{User: s.user, Pass: s.password}.AsMechanism()
}

// readPEM leaves the path out of its error, in case the key itself was given in its place.
func readPEM(setting, path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, usage("cannot read the file of %s: %w", setting, errors.Unwrap(err)).WithFix("give the path of a PEM file that this user can read")
	}
	return data, nil
}

// trusting returns a configuration that trusts the certificates in a file or, with none, the system's.
func trusting(setting, path string) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if path == "" {
		return config, nil
	}
	data, err := readPEM(setting, path)
	if config.RootCAs = x509.NewCertPool(); err == nil && !config.RootCAs.AppendCertsFromPEM(data) {
		err = usage("the file of %s holds no certificate", setting).WithFix("give the certificate of the CA in PEM form")
	}
	return config, err
}

func (s *settings) clientCertificate() (tls.Certificate, error) {
	chain, chainErr := readPEM("ssl.certificate.location", s.certificate)
	key, err := readPEM("ssl.key.location", s.key)
	if err = errors.Join(chainErr, err); err == nil {
		key, err = s.decrypt(key)
	}
	if err != nil {
		return tls.Certificate{}, err
	}
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return pair, usage("cannot use the client certificate: %w", err).WithFix("give a certificate and its key in PEM form, and check ssl.key.password")
	}
	return pair, nil
}

// decrypt returns the first encrypted key in a PEM file, or the file if it has none.
func (s *settings) decrypt(file []byte) ([]byte, error) {
	for block, rest := pem.Decode(file); block != nil; block, rest = pem.Decode(rest) {
		var der []byte
		var err error
		switch {
		case block.Type == "ENCRYPTED PRIVATE KEY":
			var key any
			if key, err = pkcs8.ParsePKCS8PrivateKey(block.Bytes, []byte(s.keyPassword)); err == nil {
				der, err = x509.MarshalPKCS8PrivateKey(key)
			}
		case block.Headers["DEK-Info"] != "":
			der, err = x509.DecryptPEMBlock(block, []byte(s.keyPassword)) //nolint:staticcheck // OpenSSL 1 writes keys so, and the file is local
		default:
			continue
		}
		if err != nil {
			return nil, usage("cannot decrypt the key in ssl.key.location").
				WithFix("set ssl.key.password to its password; if that is right, encrypt it anew with `openssl pkcs8 -topk8 -v2 aes256`")
		}
		return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), nil
	}
	return file, nil
}
