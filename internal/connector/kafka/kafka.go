// Package kafka is the Kafka target. A table's records and its checkpoint are
// written in one Kafka transaction, under a few fixed transactional ids that
// each run takes over.
package kafka

import (
	"context"
	"maps"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Kind describes Kafka.
var Kind = connector.Kind{
	Name:      "kafka",
	Schemes:   []string{"kafka"},
	Settings:  slices.Sorted(maps.Keys(settingReaders)),
	Abilities: "change events exactly once, as Debezium JSON, flat JSON or Avro",
	TestedOn:  "kfake and a fake Schema Registry, read back with kcat 1.7; no real broker",
	Address: func(url string) (string, error) {
		brokers, err := parseURL(url)
		return "kafka://" + strings.Join(brokers, ","), err
	},
	OpenTarget: open,
}

func open(_ context.Context, c connector.Config) (connector.Target, error) {
	s, err := readSettings(c)
	if err != nil {
		return nil, err
	}
	return newTarget(c, s)
}

var hostName = regexp.MustCompile(`^[A-Za-z0-9._:%-]+$`)

// parseURL returns the brokers in order. Its errors quote nothing that might be part of a password.
func parseURL(url string) ([]string, error) {
	base, query, _ := strings.Cut(url, "?")
	if query != "" {
		return nil, unknownSetting(query)
	}
	if strings.Contains(base, "@") {
		return nil, usage("a Kafka URL holds no user or password").WithFix("use the settings sasl.username and sasl.password")
	}
	malformed := usage("the Kafka URL is not a list of brokers").WithFix("write it as kafka://host:9092,host2:9092")
	list, ok := strings.CutPrefix(strings.TrimSuffix(base, "/"), "kafka://")
	if !ok {
		return nil, malformed
	}
	var brokers []string
	for broker := range strings.SplitSeq(list, ",") {
		if !strings.Contains(broker, ":") || strings.HasSuffix(broker, "]") {
			broker += ":9092"
		}
		host, port, err := net.SplitHostPort(broker)
		if n, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil || n == 0 || !hostName.MatchString(host) {
			return nil, malformed
		}
		brokers = append(brokers, strings.ToLower(broker))
	}
	slices.Sort(brokers)
	return slices.Compact(brokers), nil
}

var settingName = regexp.MustCompile(`^[a-z]+([._][a-z0-9]+)+$`)

// unknownSetting names the first key of a query, if that is clearly no piece of a password.
func unknownSetting(query string) error {
	key, _, _ := strings.Cut(query, "=")
	key = strings.ToLower(key[:min(len(key), 100)])
	distance := func(name string) int { return levenshtein.ComputeDistance(key, name) }
	nearest := slices.MinFunc(slices.Sorted(maps.Keys(settingReaders)), func(a, b string) int { return distance(a) - distance(b) })
	const listed = "docs/kafka.md lists the settings; in a value, write & as %26"
	switch {
	case distance(nearest) <= 1+len(key)/4:
		return usage("unknown Kafka setting %q", key).WithFix("did you mean %q?", nearest)
	case settingName.MatchString(key) && strings.Contains(query, "="):
		return usage("unknown Kafka setting %q", key).WithFix("%s", listed)
	}
	return usage("the Kafka URL has an unknown setting").WithFix("%s", listed)
}

func usage(format string, args ...any) *change.Fault {
	return change.Faultf(change.Usage, format, args...)
}
