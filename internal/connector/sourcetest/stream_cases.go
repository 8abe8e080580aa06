package sourcetest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// handOver loads while money moves between accounts, each move leaving a row in a
// table with no key. A move that is lost, doubled or split shows in the sums.
func handOver(f *fixture) {
	f.exec(`CREATE TABLE accounts (id BIGINT PRIMARY KEY, balance BIGINT)`, `INSERT INTO accounts VALUES (0, 0), (1, 0), (2, 0)`)
	f.createKeyless("moves", "amount BIGINT")
	var (
		balances [3]int
		moves    []string
		writer   errgroup.Group
		moved    = make(chan struct{}, 1)
	)
	ctx, stop := context.WithCancel(f.Context())
	defer stop()
	writer.Go(func() error {
		defer close(moved)
		for random := rand.New(rand.NewPCG(1, 2)); ctx.Err() == nil; time.Sleep(time.Millisecond) {
			from, to, amount := random.IntN(3), random.IntN(3), 1+random.IntN(9)
			if err := f.sys.Exec(fmt.Sprintf(`BEGIN; UPDATE accounts SET balance = balance - %[1]d WHERE id = %[2]d; INSERT INTO moves VALUES (%[1]d);
				UPDATE accounts SET balance = balance + %[1]d WHERE id = %[3]d; COMMIT`, amount, from, to)); err != nil {
				return err
			}
			balances[from] -= amount
			balances[to] += amount
			moves = append(moves, strconv.Itoa(amount))
			select {
			case moved <- struct{}{}:
			default:
			}
		}
		return nil
	})
	await := func(n int) {
		for range n {
			<-moved
		}
	}
	await(10)
	models, cut := Load(f, f.src, "accounts", "moves")
	sink := NewSink(models...)
	sink.OnCommit = func() {
		sum := 0
		for _, row := range models[0].Rows() {
			balance, _ := strconv.Atoi(row[len("0|"):])
			sum += balance
		}
		if sum != 0 {
			f.Errorf("between transactions the accounts are %q", models[0].Rows())
		}
	}
	sink.OnCommit()
	finish := Follow(f, f.src, cut, false, sink)
	await(100)
	stop()
	must(f, writer.Wait())
	finish()
	models[0].Expect(f, fmt.Sprint("0|", balances[0]), fmt.Sprint("1|", balances[1]), fmt.Sprint("2|", balances[2]))
	models[1].Expect(f, moves...)
}

func wholeTransactions(f *fixture) {
	f.exec(createPets, `CREATE TABLE toys (id BIGINT PRIMARY KEY)`)
	models, cut := Load(f, f.src, "pets", "toys")
	var txns []Txn
	var want []string
	from := cut
	for id := 10; id < 13; id++ {
		f.exec(fmt.Sprintf(`BEGIN; INSERT INTO pets VALUES (%[1]d, 'a'); INSERT INTO toys VALUES (%[1]d);
			UPDATE pets SET name = 'b' WHERE id = %[1]d; DELETE FROM toys WHERE id = %[1]d; COMMIT`, id))
		lines := strings.Split(fmt.Sprintf(`insert pets %[1]d|"a",insert toys %[1]d,update pets %[1]d|"b",delete toys %[1]d`, id), ",")
		sink := CatchUp(f, f.src, from, models...)
		if len(sink.Txns) != 1 || sink.Txns[0].Committed.IsZero() {
			f.Fatalf("one transaction arrived as %+v", sink.Txns)
		}
		f.expectLines(sink.Changes(), lines...)
		txns, want, from = append(txns, sink.Txns[0]), append(want, lines...), sink.Position
	}
	f.restart()
	if all := CatchUp(f, f.src, cut, models...); !f.sys.Merges && len(all.Txns) != len(txns) {
		f.Fatalf("%d transactions arrived as %+v", len(txns), all.Txns)
	}
	for i, txn := range append([]Txn{{Through: cut}}, txns...) {
		must(f, f.src.Recognise(f.Context(), txn.Through))
		f.expectLines(CatchUp(f, f.src, txn.Through, models...).Changes(), want[4*i:]...)
	}
}

func rollbacks(f *fixture) {
	pets, cut := f.pets()
	f.exec(`BEGIN; INSERT INTO pets VALUES (3, 'no'); DELETE FROM pets WHERE id = 1; ROLLBACK`,
		`BEGIN; INSERT INTO pets VALUES (4, 'yes'); SAVEPOINT s; UPDATE pets SET name = 'no'; ROLLBACK TO SAVEPOINT s; COMMIT`)
	f.expectLines(CatchUp(f, f.src, cut, pets).Changes(), `insert pets 4|"yes"`)
}

func keyChanges(f *fixture) {
	pets, cut := f.pets()
	f.exec(`BEGIN; UPDATE pets SET id = 9 WHERE id = 1; UPDATE pets SET id = 1 WHERE id = 2; UPDATE pets SET id = 2 WHERE id = 9; COMMIT`)
	sink := CatchUp(f, f.src, cut, pets)
	f.expectLines(sink.Changes()[:2], `before pets 1`, `update pets 9|"Rex"`)
	pets.Expect(f, `1|"Tom"`, `2|"Rex"`)
	f.exec(`UPDATE pets SET id = id + 10`, `BEGIN; DELETE FROM pets WHERE id = 11; INSERT INTO pets VALUES (11, NULL); COMMIT`)
	sink = CatchUp(f, f.src, sink.Position, pets)
	pets.Expect(f, `11|NULL`, `12|"Rex"`)
	f.exec(`DELETE FROM pets`)
	CatchUp(f, f.src, sink.Position, pets)
	pets.Expect(f)
}

func keyless(f *fixture) {
	f.createKeyless("marks", "n BIGINT, note TEXT")
	f.exec(`INSERT INTO marks VALUES (1, 'a'), (1, 'a'), (2, NULL), (2, NULL), (2, ''), (NULL, NULL)`)
	models, cut := Load(f, f.src, "marks")
	models[0].Expect(f, `1|"a"`, `1|"a"`, `2|NULL`, `2|NULL`, `2|""`, `NULL|NULL`)
	f.exec(`INSERT INTO marks VALUES (1, 'a')`, `UPDATE marks SET n = 3 WHERE n = 2 AND note IS NULL`,
		`DELETE FROM marks WHERE n IS NULL`, `UPDATE marks SET n = n`)
	CatchUp(f, f.src, cut, models...)
	models[0].Expect(f, `1|"a"`, `1|"a"`, `1|"a"`, `3|NULL`, `3|NULL`, `2|""`)
}

// adopt does what the engine does when a table has new columns, and returns Unlogged's answer.
func (f *fixture) adopt(m *Model) string {
	f.Helper()
	Retain(f, f.src, "pets")
	now := Discover(f, f.src, "pets")[0].Schema
	if !now.Extends(m.Schema) || now.SameShape(m.Schema) || now.ID != m.Schema.ID {
		f.Fatalf("%+v does not add a column to %+v", now, m.Schema)
	}
	why, err := f.src.Unlogged(f.Context(), m.Schema, now)
	must(f, err)
	m.Schema = now
	return why
}

func newColumn(f *fixture) {
	pets, cut := f.pets()
	f.exec(`INSERT INTO pets VALUES (3, 'Kit')`, `ALTER TABLE pets ADD COLUMN age BIGINT`)
	if why := f.adopt(pets); why != "" {
		f.Fatalf("a new, empty column needs a reload: %s", why)
	}
	f.exec(`UPDATE pets SET age = 7 WHERE id = 1`)
	CatchUp(f, f.src, cut, pets)
	pets.Expect(f, `1|"Rex"|7`, `2|"Tom"|NULL`, `3|"Kit"|NULL`)
}

// newColumnWritten lets the source choose between logging the values and admitting that it has not.
func newColumnWritten(f *fixture) {
	pets, cut := f.pets()
	f.exec(`ALTER TABLE pets ADD COLUMN age BIGINT`, `UPDATE pets SET age = 7 WHERE id = 1`)
	if f.adopt(pets) == "" {
		CatchUp(f, f.src, cut, pets)
		pets.Expect(f, `1|"Rex"|7`, `2|"Tom"|NULL`)
	}
}

func newColumnDefault(f *fixture) {
	pets, _ := f.pets()
	f.exec(`ALTER TABLE pets ADD COLUMN age BIGINT DEFAULT 7`)
	if f.adopt(pets) == "" {
		f.Fatal("a default changed the old rows, and Unlogged did not say so")
	}
}

// drift streams a wider row to one copy that follows the change and one that does not.
func drift(f *fixture) {
	follows, cut := f.pets()
	stays := NewModel(follows.Schema)
	f.exec(`ALTER TABLE pets ADD COLUMN age BIGINT`)
	Retain(f, f.src, "pets")
	now := Discover(f, f.src, "pets")[0].Schema
	f.exec(`INSERT INTO pets VALUES (3, 'Kit', 7)`)
	sink := NewSink(stays, follows)
	sink.OnDrift = func(string) { follows.Schema = now }
	Follow(f, f.src, cut, false, sink)()
	follows.Expect(f, `1|"Rex"|NULL`, `2|"Tom"|NULL`, `3|"Kit"|7`)
	f.expectClass(stays.Fault, change.Reload)
}

func idle(f *fixture) {
	pets, cut := f.pets()
	ctx, cancel := context.WithTimeout(f.Context(), patience)
	defer cancel()
	sink := NewSink(pets)
	sink.Position = cut
	sink.reached = func(change.Position) error {
		if sink.Idles == 3 {
			cancel()
		}
		return nil
	}
	if err := f.src.Stream(ctx, cut, false, sink); !errors.Is(err, context.Canceled) || len(sink.Txns) > 0 {
		f.Fatalf("a quiet stream returned %v after %d calls of Idle and the changes %q", err, sink.Idles, sink.Changes())
	}

	// The head must be within reach when the last write is one that the log does not keep.
	f.exec(`CREATE TABLE other (id BIGINT)`, `INSERT INTO other VALUES (1)`)
	f.expectLines(CatchUp(f, f.src, cut, pets).Changes())
}

func sideStream(f *fixture) {
	pets, cut := f.pets()
	f.exec(`INSERT INTO pets VALUES (3, 'Kit')`)
	main := NewSink(pets)
	main.OnCommit = func() { time.Sleep(2 * connector.IdleEvery) }
	finish := Follow(f, f.src, cut, false, main)
	side := NewSink(NewModel(pets.Schema))
	Follow(f, f.src, cut, true, side)()
	f.expectLines(side.Changes(), `insert pets 3|"Kit"`)
	f.exec(`DELETE FROM pets WHERE id = 1`)
	finish()
	f.expectLines(main.Changes(), `insert pets 3|"Kit"`, `delete pets 1`)
	if again := CatchUp(f, f.src, cut, NewModel(pets.Schema)); !slices.Equal(again.Changes(), main.Changes()) {
		f.Fatalf("with nothing acknowledged, a second stream got %q", again.Changes())
	}
}
