package kafka

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/kafka/event"
)

type settings struct {
	layout     event.Layout
	tombstones bool
	// prefix starts the names of topics and of schemas. topic is the one topic of all tables, or "".
	prefix, topic string

	// These are for the topics that we create. -1 leaves a count to the brokers.
	partitions, replicas int64
	cleanup, retention   string

	acks                                string
	maxRequest, bufferMemory            int64
	transactionTimeout, deliveryTimeout time.Duration
	clientOptions, producerOptions      []kgo.Opt
	protocol, mechanism, user, password string
	ca, certificate, key, keyPassword   string
	registryURL, registryCA             string
	registryUser, registryPassword      string
}

// A settingReader's error says which values would do.
type settingReader func(s *settings, text string) error

var settingReaders = map[string]settingReader{
	"format":                oneOf(func(s *settings, word string) { s.layout.Format = event.Format(word) }, "debezium", "json", "avro"),
	"schemas.enable":        oneOf(func(s *settings, word string) { s.layout.Schemas = word == "true" }, "true", "false"),
	"tombstones.on.delete":  oneOf(func(s *settings, word string) { s.tombstones = word == "true" }, "true", "false"),
	"decimal.handling.mode": oneOf(func(s *settings, word string) { s.layout.DecimalText = word == "string" }, "precise", "string"),

	"topic":                             topicSetting(maxTopicName, func(s *settings) *string { return &s.topic }),
	"topic.prefix":                      topicSetting(100, func(s *settings) *string { return &s.prefix }),
	"topic.creation.default.partitions": number(1, 100_000, func(s *settings, n int64) { s.partitions = n }),
	"topic.creation.default.replication.factor": number(1, 100, func(s *settings, n int64) { s.replicas = n }),
	"topic.creation.default.retention.ms":       number(-1, math.MaxInt64, func(s *settings, n int64) { s.retention = fmt.Sprint(n) }),
	"topic.creation.default.cleanup.policy":     oneOf(func(s *settings, word string) { s.cleanup = word }, "compact", "delete", "compact,delete"),

	"acks": oneOf(func(s *settings, word string) { s.acks = strings.Replace(word, "-1", "all", 1) }, "all", "-1", "1", "0"),
	"client.id": func(s *settings, id string) error {
		if s.clientOptions = append(s.clientOptions, kgo.ClientID(id)); len(id) > 256 {
			return errors.New("give at most 256 bytes")
		}
		return nil
	},
	"compression.type": oneOf(func(s *settings, word string) {
		s.producerOptions = append(s.producerOptions, kgo.ProducerBatchCompression(codecs[word]))
	}, slices.Sorted(maps.Keys(codecs))...),
	"max.request.size": number(1<<10, maxRecordBytes, func(s *settings, n int64) { s.maxRequest = n }),
	"buffer.memory":    number(1<<20, 1<<32, func(s *settings, n int64) { s.bufferMemory = n }),
	"linger.ms": millis(0, time.Minute, func(s *settings, d time.Duration) {
		s.producerOptions = append(s.producerOptions, kgo.ProducerLinger(d))
	}),
	"request.timeout.ms": millis(100*time.Millisecond, 15*time.Minute, func(s *settings, d time.Duration) {
		s.producerOptions = append(s.producerOptions, kgo.ProduceRequestTimeout(d))
	}),
	"retry.backoff.ms": millis(time.Millisecond, time.Minute, func(s *settings, d time.Duration) {
		s.clientOptions = append(s.clientOptions, kgo.RetryBackoffFn(func(int) time.Duration { return d }))
	}),
	"connections.max.idle.ms": millis(time.Second, 15*time.Minute, func(s *settings, d time.Duration) {
		s.clientOptions = append(s.clientOptions, kgo.ConnIdleTimeout(d))
	}),
	"metadata.max.age.ms": millis(time.Second, time.Hour, func(s *settings, d time.Duration) {
		s.clientOptions = append(s.clientOptions, kgo.MetadataMaxAge(d))
	}),
	"socket.connection.setup.timeout.ms": millis(100*time.Millisecond, 15*time.Minute, func(s *settings, d time.Duration) {
		s.clientOptions = append(s.clientOptions, kgo.DialTimeout(d))
	}),
	"delivery.timeout.ms":    millis(100*time.Millisecond, 24*time.Hour, func(s *settings, d time.Duration) { s.deliveryTimeout = d }),
	"transaction.timeout.ms": millis(100*time.Millisecond, math.MaxInt32*time.Millisecond, func(s *settings, d time.Duration) { s.transactionTimeout = d }),

	"security.protocol":        oneOf(func(s *settings, word string) { s.protocol = word }, "PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
	"sasl.mechanism":           oneOf(func(s *settings, word string) { s.mechanism = word }, "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"),
	"sasl.username":            text(func(s *settings) *string { return &s.user }),
	"sasl.password":            text(func(s *settings) *string { return &s.password }),
	"ssl.ca.location":          text(func(s *settings) *string { return &s.ca }),
	"ssl.certificate.location": text(func(s *settings) *string { return &s.certificate }),
	"ssl.key.location":         text(func(s *settings) *string { return &s.key }),
	"ssl.key.password":         text(func(s *settings) *string { return &s.keyPassword }),

	"schema.registry.url":             text(func(s *settings) *string { return &s.registryURL }),
	"schema.registry.username":        text(func(s *settings) *string { return &s.registryUser }),
	"schema.registry.password":        text(func(s *settings) *string { return &s.registryPassword }),
	"schema.registry.ssl.ca.location": text(func(s *settings) *string { return &s.registryCA }),
}

var codecs = map[string]kgo.CompressionCodec{
	"none": kgo.NoCompression(), "gzip": kgo.GzipCompression(), "snappy": kgo.SnappyCompression(),
	"lz4": kgo.Lz4Compression(), "zstd": kgo.ZstdCompression(),
}

func text(field func(*settings) *string) settingReader {
	return func(s *settings, text string) error {
		*field(s) = text
		return nil
	}
}

func topicSetting(longest int, field func(*settings) *string) settingReader {
	return func(s *settings, text string) error {
		if *field(s) = text; !legalTopic.MatchString(text) || len(text) > longest || strings.HasPrefix(text, ownPrefix) {
			return fmt.Errorf("use up to %d letters, digits, '.', '_' and '-', and start with neither '.' nor _tailrace", longest)
		}
		return nil
	}
}

func oneOf(set func(*settings, string), words ...string) settingReader {
	return func(s *settings, text string) error {
		i := slices.IndexFunc(words, func(word string) bool { return strings.EqualFold(word, text) })
		if i < 0 {
			return fmt.Errorf("use one of: %s", strings.Join(words, ", "))
		}
		set(s, words[i])
		return nil
	}
}

func number(least, most int64, set func(*settings, int64)) settingReader {
	return func(s *settings, text string) error {
		n, err := strconv.ParseInt(text, 10, 64)
		if err != nil || n < least || n > most {
			return fmt.Errorf("give a whole number from %d to %d", least, most)
		}
		set(s, n)
		return nil
	}
}

func millis(least, most time.Duration, set func(*settings, time.Duration)) settingReader {
	return number(least.Milliseconds(), most.Milliseconds(), func(s *settings, n int64) { set(s, time.Duration(n)*time.Millisecond) })
}

func readSettings(c connector.Config) (*settings, error) {
	brokers, err := parseURL(c.URL)
	if err != nil {
		return nil, err
	}
	s := &settings{
		layout: event.Layout{Format: event.Debezium}, tombstones: true, prefix: c.Pipeline, partitions: -1, replicas: -1,
		acks: "all", maxRequest: maxRecordBytes, bufferMemory: c.Memory / 2,
		// That is the most that brokers allow by default.
		transactionTimeout: 15 * time.Minute, deliveryTimeout: 2 * time.Minute,
		clientOptions: []kgo.Opt{
			kgo.SeedBrokers(brokers...), kgo.ClientID("tailrace"), kgo.DisableClientMetrics(), kgo.MetadataMinAge(100 * time.Millisecond),
			// A client that fails reports at once, and the engine decides when to try again.
			kgo.RequestRetries(3), kgo.RetryBackoffFn(func(tries int) time.Duration { return time.Duration(min(tries, 20)) * 50 * time.Millisecond }),
		},
		producerOptions: []kgo.Opt{kgo.ProducerLinger(5 * time.Millisecond)},
	}
	var errs []error
	for _, key := range slices.Sorted(maps.Keys(c.Settings)) {
		if read := settingReaders[key]; read == nil {
			errs = append(errs, unknownSetting(key+"="))
		} else if err := read(s, c.Settings[key]); err != nil {
			errs = append(errs, usage("%s has a wrong value", key).WithFix("%s", err))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	s.layout.Shared = s.topic != ""
	return s, cmp.Or(s.vetFormat(), s.secure())
}

// vetFormat refuses a setting that the format would ignore.
func (s *settings) vetFormat() error {
	switch format := s.layout.Format; {
	case format == event.Avro && s.registryURL == "":
		return usage("Avro needs a Schema Registry").WithFix("set schema.registry.url")
	case format != event.Avro && s.registryURL+s.registryUser+s.registryPassword+s.registryCA != "":
		return usage("only Avro uses a Schema Registry").WithFix("set format=avro, or drop the schema.registry settings")
	case format != event.Debezium && s.layout.Schemas:
		return usage("only Debezium's JSON can carry its schema").WithFix("drop schemas.enable")
	case format == event.Flat:
		s.layout.DecimalText = false // it has no other way
	}
	return nil
}
