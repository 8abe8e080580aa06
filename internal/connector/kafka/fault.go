package kafka

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// refusals are the answers of a broker that will not change until the user acts.
var refusals = []struct {
	cause error
	class change.Class
	fix   string
}{
	{kerr.SaslAuthenticationFailed, change.StopJob, "check sasl.username, sasl.password and sasl.mechanism"},
	{kerr.UnsupportedSaslMechanism, change.StopJob, "set sasl.mechanism to one that the brokers offer"},
	{kerr.IllegalSaslState, change.StopJob, "set security.protocol to that of the brokers' listener"},
	{kerr.ClusterAuthorizationFailed, change.StopJob, "grant the permissions in docs/kafka.md"},
	{kerr.TransactionalIDAuthorizationFailed, change.StopJob, "grant Write and Describe on the transactional ids that start with " + ownPrefix + "."},
	{kerr.InvalidTransactionTimeout, change.StopJob, "set transaction.timeout.ms to the brokers' transaction.max.timeout.ms, or less"},
	{kerr.TopicAuthorizationFailed, change.StopTable, "grant Create, Describe, DescribeConfigs, Read and Write on the topic"},
	{kerr.InvalidTopicException, change.StopTable, "Kafka does not tell '.' from '_' in names: rename the table in the pipeline file, or set topic.prefix"},
	{kerr.InvalidReplicationFactor, change.StopTable, "set topic.creation.default.replication.factor, or create the topic yourself"},
	{kerr.InvalidPartitions, change.StopTable, "set topic.creation.default.partitions, or create the topic yourself"},
	{kerr.PolicyViolation, change.StopTable, "change the topic.creation settings, or create the topic yourself"},
	{kerr.InvalidConfig, change.StopTable, "change the topic.creation settings, or create the topic yourself"},
	{kerr.MessageTooLarge, change.StopTable, fixTooLarge},
	{kerr.RecordListTooLarge, change.StopTable, "raise the topic's segment.bytes above its max.message.bytes, and run again"},
	{kerr.InvalidRecord, change.StopTable, "a compacted topic takes only tables with a key: set its cleanup.policy to delete, and run again"},
	{kerr.UnsupportedCompressionType, change.StopTable, "choose another compression.type"},
}

const fixTooLarge = "raise the topic's max.message.bytes, and max.request.size if it is set, and run again"

// fault says what failed, and classes the cause.
func fault(err error, format string, args ...any) error {
	if _, classed := errors.AsType[*change.Fault](err); err == nil || classed || errors.Is(err, connector.ErrConflict) {
		return err
	}
	f := &change.Fault{Err: fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), err)}
	for _, r := range refusals {
		if errors.Is(err, r.cause) {
			f.Class, f.Fix = r.class, r.fix
		}
	}
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	_, hungUp := errors.AsType[*kgo.ErrFirstReadEOF](err)
	switch op, _ := errors.AsType[*net.OpError](err); {
	case untrusted:
		f.Class, f.Fix = change.StopJob, "set the ssl.ca.location of the CA that signed it, and use a host name that the certificate has"
	case op != nil && op.Op == "remote error":
		f.Class, f.Fix = change.StopJob, "set ssl.certificate.location and ssl.key.location to a certificate that the brokers trust"
	case notTLS, hungUp, errors.Is(err, io.EOF):
		f.Fix = "if this lasts, check that security.protocol and the sasl settings suit the server"
	case op != nil && op.Op == "dial":
		f.Fix = "check that the server runs, and that this machine can reach it"
	}
	return f
}

// ofPipeline raises a fault that would stop a table, where it has arisen in what all tables need.
func ofPipeline(err error) error {
	if change.ClassOf(err) == change.StopTable {
		return &change.Fault{Class: change.StopJob, Err: err, Fix: change.FixOf(err)}
	}
	return err
}

// brokerError returns the error that a response has, if any, with the broker's own words.
func brokerError(code int16, message *string) error {
	err := kerr.ErrorForCode(code)
	if err != nil && message != nil && *message != "" {
		return fmt.Errorf("%w (%s)", err, *message)
	}
	return err
}

func isFenced(err error) bool {
	return errors.Is(err, kerr.ProducerFenced) || errors.Is(err, kerr.InvalidProducerEpoch)
}

func errNotCompacted(name string) error {
	return change.Faultf(change.StopJob, "topic %s is not compacted, so it would lose the pipeline's state", name).
		WithFix("set its cleanup.policy to compact")
}
