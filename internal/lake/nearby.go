package lake

import (
	"errors"
	"io"
	"os"
)

// requestBytes is about what an object store sends in the time that it takes to answer a request.
const requestBytes = 1 << 20

// nearby is the local copy of a remote file. A file is copied once its short
// reads have cost as much time as reading all of it would, so a small file takes
// one request, and no way of reading takes much over twice the best time.
type nearby struct {
	file *os.File
	// credit is the file's size, less what its short reads have wasted.
	credit int64
}

// copyIfDue is called before each remote read of n bytes.
func (o *openFile) copyIfDue(n int) error {
	c := &o.nearby
	if c.credit -= max(0, requestBytes-int64(n)); c.credit >= int64(n) {
		return nil
	}
	r, err := o.lake.Bucket.NewReader(o.ctx, o.key, nil)
	if err != nil {
		return err
	}
	defer r.Close()
	if err := os.MkdirAll(o.lake.Cache, 0o700); err != nil {
		return err
	}
	if c.file, err = os.CreateTemp(o.lake.Cache, "read-"); err != nil {
		return err
	}
	_ = os.Remove(c.file.Name()) // so that a kill leaves nothing; Windows refuses
	if _, err = io.Copy(c.file, r); err != nil {
		c.close()
	}
	return err
}

func (o *openFile) readNearby(p []byte, offset int64) (int, error) {
	n, err := o.nearby.file.ReadAt(p, offset)
	if err != nil && !errors.Is(err, io.EOF) {
		o.failed = err
	}
	return n, err
}

func (c *nearby) close() {
	if c.file != nil {
		_, _ = c.file.Close(), os.Remove(c.file.Name())
		c.file = nil
	}
}
