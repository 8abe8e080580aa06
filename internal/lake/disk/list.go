package disk

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"gocloud.dev/blob/driver"
)

// ListPaged reads the folders once, for the first page. A page token is the
// keys still to come, each ended by a NUL, so a later page costs only its own
// length. With a delimiter, empty folders are listed too.
func (b *bucket) ListPaged(ctx context.Context, opts *driver.ListOptions) (*driver.ListPage, error) {
	if opts.Delimiter != "" && opts.Delimiter != "/" {
		return nil, fmt.Errorf("delimiter %q: %w", opts.Delimiter, errors.ErrUnsupported)
	}
	rest := opts.PageToken
	if len(rest) == 0 {
		keys, err := b.appendKeys(ctx, nil, opts.Prefix, opts.Delimiter == "")
		if err != nil {
			return nil, err
		}
		slices.Sort(keys)
		for _, key := range keys {
			rest = append(append(rest, key...), 0)
		}
	}
	var objects []*driver.ListObject
	for len(rest) > 0 && len(objects) < cmp.Or(opts.PageSize, 1000) {
		var key []byte
		key, rest, _ = bytes.Cut(rest, []byte{0})
		object := &driver.ListObject{Key: string(key), IsDir: bytes.HasSuffix(key, []byte("/"))}
		if !object.IsDir {
			info, err := os.Stat(filepath.Join(b.root, filepath.FromSlash(object.Key)))
			if errors.Is(err, fs.ErrNotExist) {
				continue // deleted since the first page
			} else if err != nil {
				return nil, err
			}
			object.ModTime, object.Size = info.ModTime(), info.Size()
		}
		objects = append(objects, object)
	}
	return &driver.ListPage{Objects: objects, NextPageToken: rest}, ctx.Err()
}

func (b *bucket) appendKeys(ctx context.Context, keys []string, prefix string, recurse bool) ([]string, error) {
	folder, start := path.Split(prefix)
	dir, err := b.root, error(nil)
	if folder != "" {
		dir, err = b.path(strings.TrimSuffix(folder, "/"))
	}
	if err := errors.Join(err, ctx.Err()); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		switch key := folder + entry.Name(); {
		case !strings.HasPrefix(entry.Name(), start):
		case !entry.IsDir():
			keys = append(keys, key)
		case !recurse:
			keys = append(keys, key+"/")
		default:
			if keys, err = b.appendKeys(ctx, keys, key+"/", true); err != nil {
				return nil, err
			}
		}
	}
	return keys, nil
}
