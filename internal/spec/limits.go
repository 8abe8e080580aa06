package spec

import "github.com/goccy/go-yaml/token"

// The limits of a file. The YAML parser's cost grows faster than its input with
// each of the middle ones, and aliases can multiply the values of a small file.
const (
	maxFile   = 1 << 20
	maxTokens = 100_000
	maxDepth  = 16
	maxIndent = 200
	maxKey    = 1024
	maxKeys   = 2000
	maxEmpty  = 200
	maxValues = 500_000
)

// overLimit returns the token at which a file passes a limit, and which that is.
func overLimit(tokens token.Tokens) (*token.Token, string) {
	if len(tokens) > maxTokens {
		return tokens[maxTokens], "the file has too many keys and values"
	}
	var depth, empty int
	// keys counts those of the open mapping at each indent.
	var keys [maxIndent + 2]int
	for i, t := range tokens {
		before, after := tokens[max(i-1, 0)], tokens[min(i+1, len(tokens)-1)]
		switch t.Type {
		case token.SequenceStartType, token.MappingStartType:
			depth++
		case token.SequenceEndType, token.MappingEndType:
			depth = max(0, depth-1)
		case token.SequenceEntryType:
			clear(keys[indent(t)+1:])
		case token.MappingValueType:
			clear(keys[indent(before)+1:])
			if depth == 0 {
				keys[indent(before)]++
			}
		}
		if leavesEmpty(tokens[max(i-2, 0)], before, t, after) {
			empty++
		}
		switch {
		case depth > maxDepth, t.Type == token.SequenceEntryType && t.Position.Column > maxIndent:
			return t, "nested more deeply than any setting is"
		case t.Type == token.MappingValueType && len(before.Value) > maxKey:
			return t, "the key is too long"
		case keys[indent(before)] > maxKeys:
			return t, "the mapping has too many keys"
		case empty > maxEmpty:
			return t, "the file has too many empty values"
		}
	}
	return nil, ""
}

func indent(t *token.Token) int { return min(max(t.Position.Column, 0), maxIndent) }

// leavesEmpty reports whether t may stand where the parser has to make up a null.
func leavesEmpty(earlier, before, t, after *token.Token) bool {
	switch t.Type {
	case token.SequenceEntryType:
		return after.Position.Column <= t.Position.Column
	case token.MappingValueType:
		return after.Type == token.CollectEntryType || after.Type == token.MappingEndType ||
			after.Position.Column <= before.Position.Column && after.Type != token.SequenceEntryType
	case token.CollectEntryType:
		return earlier.Type == token.CollectEntryType
	default:
		return t.Type == token.MappingKeyType || t.Type == token.TagType || t.Type == token.DocumentHeaderType
	}
}
