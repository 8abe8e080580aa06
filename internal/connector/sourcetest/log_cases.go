package sourcetest

import (
	"github.com/tailrace/tailrace/internal/change"
)

func (f *fixture) expectHolder(held bool) {
	f.Helper()
	backlog, err := f.src.Backlog(f.Context(), change.Position{})
	must(f, err)
	if (backlog.Holder != "") != held {
		f.Fatalf("the backlog is %+v, want a holder: %t", backlog, held)
	}
}

func acknowledge(f *fixture) {
	pets, cut := f.pets()
	if earliest := Retain(f, f.src, "pets"); earliest.IsZero() || cut.Before(earliest) {
		f.Fatalf("the log starts at %q, and the cut is %q", earliest.At, cut.At)
	}
	f.exec(`INSERT INTO pets VALUES (3, 'Kit')`)
	acknowledged := CatchUp(f, f.src, cut, pets).Position
	f.exec(`INSERT INTO pets VALUES (4, 'Bo')`)
	backlog, err := f.src.Backlog(f.Context(), acknowledged)
	must(f, err)
	if backlog.Holder == "" || !backlog.Pending || backlog.Bytes <= 0 {
		f.Fatalf("with a change waiting, the backlog is %+v", backlog)
	}
	must(f, f.src.Acknowledge(f.Context(), acknowledged))
	CatchUp(f, f.src, acknowledged, NewModel(pets.Schema))

	f.restart()
	must(f, f.src.Recognise(f.Context(), acknowledged))
	if earliest := Retain(f, f.src, "pets"); !cut.Before(earliest) || acknowledged.Before(earliest) {
		f.Fatalf("the log starts at %q, want after %q and no later than %q", earliest.At, cut.At, acknowledged.At)
	}
	f.expectLines(CatchUp(f, f.src, acknowledged, pets).Changes(), `insert pets 4|"Bo"`)
}

func retainExactly(f *fixture) {
	f.exec(createPets, `CREATE TABLE toys (id BIGINT PRIMARY KEY)`)
	models, cut := Load(f, f.src, "pets")
	sink := NewSink(models[0], NewModel(Discover(f, f.src, "toys")[0].Schema))
	finish := Follow(f, f.src, cut, false, sink)
	f.exec(`INSERT INTO toys VALUES (1)`, `INSERT INTO pets VALUES (3, 'Kit')`)
	Retain(f, f.src, "toys")
	f.exec(`INSERT INTO toys VALUES (2)`, `INSERT INTO pets VALUES (4, 'Bo')`)
	finish()
	f.expectLines(sink.Changes(), `insert pets 3|"Kit"`, `insert toys 2`)

	Retain(f, f.src, "pets", "toys")
	why, err := f.src.Unlogged(f.Context(), models[0].Schema, Discover(f, f.src, "pets")[0].Schema)
	must(f, err)
	if why == "" {
		f.Fatal("a table was out of the log for a while, and Unlogged did not say so")
	}
}

func recognise(f *fixture) {
	_, cut := f.pets()
	other := newFixture(f.T, f.fresh)
	other.pets()
	other.fill("pets", 10, 100)
	must(f, f.src.Recognise(f.Context(), cut))
	f.expectClass(other.src.Recognise(f.Context(), cut), change.StopJob)
}

func remove(f *fixture) {
	pets, cut := f.pets()
	f.exec(`INSERT INTO pets VALUES (3, 'Kit')`)
	last := CatchUp(f, f.src, cut, pets).Position
	f.restart()
	for _, first := range []bool{true, false} {
		removed, err := f.src.Remove(f.Context())
		must(f, err)
		if (len(removed) > 0) != first {
			f.Fatalf("removed %q; the first removal: %t", removed, first)
		}
		f.expectHolder(false)
	}
	f.exec(`DELETE FROM pets WHERE id = 1`)
	if earliest := Retain(f, f.src, "pets"); !last.Before(earliest) {
		f.Fatalf("a new log starts at %q, which hides the gap after %q", earliest.At, last.At)
	}
	models, _ := Load(f, f.src, "pets")
	models[0].Expect(f, `2|"Tom"`, `3|"Kit"`)
}
