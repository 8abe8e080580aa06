package keyindex

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestAgainstAMap(t *testing.T) {
	for seed := range uint64(20) {
		r, dir := rand.New(rand.NewPCG(seed, 0)), t.TempDir()
		x, err := New(dir, 0)
		if err != nil {
			t.Fatal(err)
		}
		want := map[Hash][]Place{}
		file := x.AddFile(File{})
		keys := 1 + r.IntN(2000)
		for step := range uint32(20_000) {
			// Few distinct high halves make long runs of slots, some of which wrap round.
			n := uint64(r.IntN(keys))
			key := Hash{Hi: -(n % 50) * (1 << 57), Lo: n}
			switch op := r.IntN(1000); {
			case op < 520:
				if err := x.Prepare([]Hash{key}); err != nil {
					t.Fatal(err)
				}
				x.Put(key, Place{file, step})
				want[key] = append(want[key], Place{file, step})
			case op < 997:
				got, ok := x.Take(key)
				i := slices.Index(want[key], got)
				if ok != (len(want[key]) > 0) || ok && i < 0 {
					t.Fatalf("seed %d: took %v, %v from %v", seed, got, ok, want[key])
				} else if ok {
					want[key] = slices.Delete(want[key], i, i+1)
				}
			case op == 997:
				file = x.AddFile(File{})
			case op == 998 && file > 1:
				delete(x.Files, file-1)
				for key, places := range want {
					want[key] = slices.DeleteFunc(places, func(p Place) bool { return p.File == file-1 })
				}
			case op == 999:
				if err := x.Save(); err != nil {
					t.Fatal(err)
				}
				x = Open(dir)
			}
		}
		x.Drop()
	}
}

func TestOpenTakesOnlyASoundIndex(t *testing.T) {
	for name, c := range map[string]struct {
		damage func([]byte) []byte
		sound  bool
	}{
		"whole":   {func(b []byte) []byte { return b }, true},
		"one bit": {func(b []byte) []byte { b[100] ^= 1; return b }, false},
		"cut":     {func(b []byte) []byte { return b[:len(b)-1] }, false},
		"empty":   {func([]byte) []byte { return nil }, false},
	} {
		dir := t.TempDir()
		x, err := New(dir, 10)
		if err != nil || Open(dir) != nil {
			t.Fatalf("an index that is in use was opened again, or %v", err)
		}
		if err := x.Save(); err != nil {
			t.Fatal(err)
		}
		data, _ := os.ReadFile(filepath.Join(dir, savedName))
		if err := os.WriteFile(filepath.Join(dir, savedName), c.damage(data), 0o600); err != nil {
			t.Fatal(err)
		}
		if x = Open(dir); (x != nil) != c.sound || Open(dir) != nil {
			t.Errorf("%s: opened %v", name, x != nil)
		}
	}
}
