package kafka

import (
	"crypto/sha256"
	"fmt"
	"regexp"

	"github.com/tailrace/tailrace/internal/change"
)

const (
	maxTopicName = 249
	// ownPrefix starts the names of our own topics.
	ownPrefix = "_tailrace"
)

var legalTopic = regexp.MustCompile(`^[A-Za-z0-9_-][A-Za-z0-9._-]*$`)

// qualified returns prefix.schema.table as a legal topic name, a different one for each table.
func qualified(prefix string, table change.Name) string {
	name := prefix + "." + escape(table.Schema) + "." + escape(table.Table)
	if len(name) <= maxTopicName {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	suffix := fmt.Sprintf("---%X", sum[:16]) // no escaped name has three hyphens in a row
	return name[:maxTopicName-len(suffix)] + suffix
}

// escape writes a byte as --XX unless it is a letter, a digit, '_', or a hyphen before one of those.
func escape(name string) string {
	word := func(i int) bool {
		if i == len(name) {
			return false
		}
		c := name[i]
		return c == '_' || '0' <= c && c <= '9' || 'a' <= c|0x20 && c|0x20 <= 'z'
	}
	var out []byte
	for i := range len(name) {
		if word(i) || name[i] == '-' && word(i+1) {
			out = append(out, name[i])
		} else {
			out = fmt.Appendf(out, "--%02X", name[i])
		}
	}
	return string(out)
}
