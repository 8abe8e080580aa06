package spec

import (
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var (
	schemePrefix = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+-]+:`)
	// serverPrefix matches up to a URL's credentials or host, as in delta:s3://.
	serverPrefix = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+-]*:)+//`)
	// credentialsInPath matches what a connector would take for a path, and print.
	credentialsInPath = regexp.MustCompile(`^[\w+-]+:(/?|[\w+-]+:/*)[^/:@]+:[^/]*@`)
	secretKey         = regexp.MustCompile(`(?i)password|secret|token`)
)

// Scheme returns a URL's scheme in lower case, or "" if the text is no URL.
func Scheme(text string) string {
	return strings.ToLower(strings.TrimSuffix(schemePrefix.FindString(text), ":"))
}

// splitServer cuts a URL around its credentials and host, which are "" in one that names a file.
func splitServer(text string) (prefix, authority, rest string) {
	prefix = serverPrefix.FindString(text)
	if prefix == "" {
		return "", "", text
	}
	rest = text[len(prefix):]
	end := strings.IndexAny(rest+"/", "/?#")
	return prefix, rest[:end], rest[end:]
}

// ParseEndpoint reads a URL, and moves the connector's settings out of its
// query. A relative path is taken from dir.
func ParseEndpoint(text, dir string, role Role, systems Systems) (Endpoint, error) {
	if scheme := Scheme(text); scheme != "" {
		text = scheme + text[len(scheme):]
	}
	// Read by the standard, part of such a password would be a host or a path, and be printed.
	if _, authority, rest := splitServer(text); strings.Contains(authority, ":") && strings.Contains(rest, "@") {
		return Endpoint{}, wrong("the URL does not show where its password ends").
			WithFix("in a password write / as %%2F, ? as %%3F and # as %%23; after the host write @ as %%40")
	}
	names, err := systems(text, role)
	if err != nil {
		return Endpoint{}, err
	}
	if credentialsInPath.MatchString(text) {
		return Endpoint{}, wrong("the URL has a server's address where a path belongs").
			WithFix("write SCHEME://USER:PASSWORD@HOST/NAME for a server, and SCHEME:PATH for a file")
	}
	e := Endpoint{Settings: map[string]string{}}
	e.URL = editQuery(text, func(key, pair string) string {
		if !slices.Contains(names, key) {
			return pair
		}
		_, encoded, _ := strings.Cut(pair, "=")
		value, bad := url.PathUnescape(encoded)
		if _, twice := e.Settings[key]; twice || bad != nil || value == "" {
			err = wrong("the URL does not give %s one value", key).WithFix("write %s=VALUE once, with %% as %%25", key)
		}
		if err == nil {
			e.Settings[key], err = anchorSetting(key, value, dir)
		}
		return ""
	})
	if err == nil {
		e.URL, err = absolute(e.URL, dir)
	}
	return e, err
}

// editQuery passes each KEY=VALUE of a URL's query through edit, which drops
// it by returning "". Nothing is encoded anew.
func editQuery(text string, edit func(key, pair string) string) string {
	base, query, _ := strings.Cut(text, "?")
	separator := "?"
	var out strings.Builder
	out.WriteString(base)
	for pair := range strings.SplitSeq(query, "&") {
		key, _, _ := strings.Cut(pair, "=")
		if plain, err := url.PathUnescape(key); err == nil {
			key = plain
		}
		if pair = edit(key, pair); pair != "" {
			out.WriteString(separator + pair)
			separator = "&"
		}
	}
	return out.String()
}

// absolute anchors the path in a URL of the form SCHEME:PATH.
func absolute(text, dir string) (string, error) {
	base, _, _ := strings.Cut(text, "?")
	scheme, path, _ := strings.Cut(base, ":")
	if path == "" || path[0] == ':' || serverPrefix.MatchString(text) || filepath.IsAbs(path) {
		return text, nil
	}
	path, err := anchor(path, dir)
	if err != nil {
		return "", err
	}
	if strings.Contains(path, "?") {
		return "", wrong("the path leads through a folder with ? in its name").WithFix("rename the folder, or name it by a symbolic link")
	}
	return scheme + ":" + path + text[len(base):], nil
}

// anchorSetting anchors the value of a setting that names a file, as Kafka's ssl.ca.location does.
func anchorSetting(key, value, dir string) (string, error) {
	if !strings.HasSuffix(key, ".location") || value == "" || filepath.IsAbs(value) {
		return value, nil
	}
	return anchor(value, dir)
}

// anchor makes a relative path absolute.
func anchor(path, dir string) (string, error) {
	var err error
	// No shell expands the ~ in delta:~/lake.
	if below, ok := strings.CutPrefix(path, "~/"); ok {
		path = below
		dir, err = os.UserHomeDir()
	}
	if err == nil {
		path, err = filepath.Abs(filepath.Join(dir, path))
	}
	if err != nil {
		return "", wrong("finding the path's folder: %w", err).WithFix("write an absolute path")
	}
	return path, nil
}

// WithoutSecrets returns the endpoint as one URL, settings included, in which
// each secret is replaced by what stand returns for its name, or else left out.
func (e Endpoint) WithoutSecrets(stand func(name string) string) string {
	prefix, authority, rest := splitServer(e.URL)
	if at := strings.LastIndex(authority, "@"); at >= 0 {
		if user, _, secret := strings.Cut(authority[:at], ":"); secret {
			authority = strings.TrimSuffix(user+":"+stand("password"), ":") + authority[at:]
		}
	}
	if !strings.Contains(rest, "?") {
		rest += "?"
	}
	for _, key := range slices.Sorted(maps.Keys(e.Settings)) {
		rest += "&" + key + "=" + escape(e.Settings[key])
	}
	return editQuery(prefix+authority+rest, func(key, pair string) string {
		if !secretKey.MatchString(key) {
			return pair
		}
		if text := stand(key); text != "" {
			return key + "=" + text
		}
		return ""
	})
}

// escape encodes text for a URL's credentials or query. A colon stays, so that
// one variable can hold both the user and the password.
func escape(text string) string {
	return strings.NewReplacer("+", "%20", "%3A", ":").Replace(url.QueryEscape(text))
}
