package codec

// reader takes apart a binary value of several fields. After its first error
// it returns only zeros and empty slices.
type reader struct {
	rest  []byte
	err   error
	start int // of the cell in dst
}

func newReader(dst, src []byte) reader { return reader{rest: src, start: len(dst)} }

func (r *reader) fail(err error) {
	if r.err == nil {
		r.rest, r.err = nil, err
	}
}

func (r *reader) take(size int) []byte {
	if size < 0 || size > len(r.rest) {
		r.fail(errMalformed)
		return nil
	}
	field := r.rest[:size]
	r.rest = r.rest[size:]
	return field
}

func (r *reader) uint(size int) (n uint32) {
	for _, b := range r.take(size) {
		n = n<<8 | uint32(b)
	}
	return n
}

func (r *reader) int32() int { return int(int32(r.uint(4))) }

// null takes the mark of a NULL, if that comes next.
func (r *reader) null() bool {
	if len(r.rest) < 4 || int32(be.Uint32(r.rest)) != -1 {
		return false
	}
	r.rest = r.rest[4:]
	return true
}

// value decodes a nested value, which follows its length.
func (r *reader) value(dst []byte, decode Decoder) []byte {
	src := r.take(r.int32())
	if r.err != nil {
		return dst
	}
	dst, err := decode(dst, src)
	if err != nil {
		r.fail(err)
	}
	return dst
}

// finish returns a Decoder's results.
func (r *reader) finish(dst []byte) ([]byte, error) {
	if len(r.rest) > 0 {
		r.fail(errMalformed)
	}
	if r.err != nil {
		return dst[:r.start], r.err
	}
	return dst, nil
}
