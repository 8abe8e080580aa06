package sourcetest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

func discover(f *fixture) {
	f.exec(createPets, `CREATE TABLE stock (n DECIMAL(10,2), shop BIGINT NOT NULL, item TEXT NOT NULL,
		sold BOOLEAN, weight DOUBLE PRECISION, PRIMARY KEY (shop, item))`)
	tables := Discover(f, f.src, "stock", "pets")
	stock := tables[0]
	var columns []string
	for _, c := range stock.Columns {
		columns = append(columns, c.Name+" "+c.Type.String())
	}
	f.expectLines(columns, "n decimal(10,2)", "shop int64", "item string", "sold boolean", "weight float64")
	if stock.Name.Schema != f.sys.Schema || !slices.Equal(stock.Key, []int{1, 2}) || stock.Fault != nil ||
		stock.Capture == connector.ByReload || stock.ID == "" || stock.ID == tables[1].ID {
		f.Fatalf("discovered %+v with %+v", stock, stock.Schema)
	}
	for _, follow := range []bool{false, true} {
		findings, err := f.src.Check(f.Context(), tables, follow)
		must(f, err)
		if slices.ContainsFunc(findings, func(x connector.Finding) bool { return x.Blocking }) {
			f.Fatalf("a sound set-up has the findings %+v", findings)
		}
	}
	f.expectHolder(false)

	Retain(f, f.src, "stock", "pets")
	was := Discover(f, f.src, "pets")[0]
	f.exec(`INSERT INTO pets VALUES (3, 'Kit')`)
	Retain(f, f.src, "stock", "pets")
	f.restart()
	if now := Discover(f, f.src, "pets")[0]; !now.Equal(was.Schema) {
		f.Fatalf("with no change to the table, %+v became %+v", was.Schema, now.Schema)
	}
	all, err := f.src.Discover(f.Context(), func(change.Name) bool { return true })
	must(f, err)
	inOrder(f, all, []string{"stock", "pets"})
}

func oddNames(f *fixture) {
	const name = `Odd "x'; --.é %s?$1\`
	table := `"` + strings.ReplaceAll(name, `"`, `""`) + `"`
	f.exec(`CREATE TABLE `+table+` ("select" BIGINT PRIMARY KEY, "a ""b"", 'c'" TEXT, "new" TEXT)`,
		`INSERT INTO `+table+` VALUES (1, 'a', 'b'), (2, '', NULL)`)
	models, cut := Load(f, f.src, name)
	f.exec(`INSERT INTO `+table+` VALUES (3, 'it''s', '日本')`, `UPDATE `+table+` SET "select" = 4 WHERE "select" = 1`)
	CatchUp(f, f.src, cut, models...)
	models[0].Expect(f, `4|"a"|"b"`, `2|""|NULL`, `3|"it's"|"日本"`)
	f.expectLines([]string{models[0].Schema.Columns[1].Name}, `a "b", 'c'`)
}

func onePointInTime(f *fixture) {
	f.exec(createPets, `CREATE TABLE empty (id BIGINT PRIMARY KEY)`)
	names := []change.Name{{Schema: f.sys.Schema, Table: "pets"}, {Schema: f.sys.Schema, Table: "empty"}, {Schema: f.sys.Schema, Table: "absent"}}
	snap, err := f.src.Snapshot(f.Context(), names, false)
	must(f, err)
	defer func() { must(f, snap.Close()) }()
	f.exec(`DELETE FROM pets WHERE id = 1; INSERT INTO pets VALUES (3, 'Kit'); INSERT INTO empty VALUES (1)`)
	tables := inOrder(f, slices.Clone(snap.Tables()), []string{"pets", "empty"})
	for i, want := range [][]string{{`1|"Rex"`, `2|"Tom"`}, nil} {
		m, err := Copy(f.Context(), snap, tables[i].Schema)
		must(f, err)
		m.Expect(f, want...)
	}
	f.expectHolder(false)

	chunks, err := snap.Split(f.Context(), tables[0].Schema, 1)
	must(f, err)
	refused := errors.New("refused")
	if err := snap.Copy(f.Context(), tables[0].Schema, chunks[0], func(*change.Batch) error { return refused }); !errors.Is(err, refused) {
		f.Fatalf("a copy whose emit failed returned %v", err)
	}
}

func laterSnapshot(f *fixture) {
	f.exec(`CREATE TABLE big (id BIGINT PRIMARY KEY, pad TEXT)`)
	rows := f.fill("big", 1, 50_000)
	Retain(f, f.src, "big")
	first, schemas := Snapshot(f, f.src, true, "big")
	chunks, err := first.Split(f.Context(), schemas[0], 4)
	must(f, errors.Join(err, first.Close()))

	f.exec(`DELETE FROM big WHERE id <= 100`)
	rows = slices.Concat(rows[100:], f.fill("big", -500, 0), f.fill("big", 60_000, 65_000))
	f.restart()
	second, _ := Snapshot(f, f.src, true, "big")
	defer func() { must(f, second.Close()) }()
	m, err := copyChunks(f.Context(), second, schemas[0], chunks)
	must(f, err)
	m.Expect(f, rows...)
}

func lookup(f *fixture) {
	f.exec(`CREATE TABLE stock (n BIGINT, shop BIGINT NOT NULL, item TEXT NOT NULL, PRIMARY KEY (shop, item))`,
		`INSERT INTO stock VALUES (10, 1, 'a'), (20, 1, 'it''s'), (30, 2, 'a'), (40, 2, 'it''s')`)
	snap, schemas := Snapshot(f, f.src, false, "stock")
	defer func() { must(f, snap.Close()) }()
	f.exec(`UPDATE stock SET n = 0`)
	for _, asText := range []bool{false, true} {
		s, want := schemas[0], []string{`20|1|"it's"`, `30|2|"a"`}
		if asText {
			s, want = AsText(s, "shop"), []string{`20|"1"|"it's"`, `30|"2"|"a"`}
		}
		keys := change.NewBatch(s)
		for shop, item := range append([]string{"a", "it's", "a"}, make([]string, 3000)...) {
			cell := binary.LittleEndian.AppendUint64(nil, uint64(shop))
			if asText {
				cell = fmt.Append(nil, shop)
			}
			keys.Columns[0].AppendEmpty(change.Null)
			keys.Columns[1].Append(cell)
			keys.Columns[2].Append([]byte(item))
			keys.Ops = append(keys.Ops, change.Delete)
		}
		m := NewModel(s)
		must(f, snap.Lookup(f.Context(), keys, m.Apply))
		m.Expect(f, want...)
	}
}

// otherTypes feeds three copies of one table, each in its own types, by load and by stream.
func otherTypes(f *fixture) {
	f.exec(`CREATE TABLE prices (id BIGINT PRIMARY KEY, price DECIMAL(10,2), weight DOUBLE PRECISION)`,
		`INSERT INTO prices VALUES (1, 1.25, 0.5)`)
	Retain(f, f.src, "prices")
	snap, schemas := Snapshot(f, f.src, true, "prices")
	narrow := AsText(schemas[0])
	narrow.Columns[1].Type = change.Type{Kind: change.Decimal, Precision: 4, Scale: 3}
	var models []*Model
	for _, s := range []*change.Schema{narrow, schemas[0], AsText(schemas[0], "id", "price", "weight")} {
		m, err := Copy(f.Context(), snap, s)
		must(f, err)
		models = append(models, m)
	}
	cut := snap.Cut()
	must(f, snap.Close())

	f.exec(`INSERT INTO prices VALUES (2, -2.75, NULL)`)
	cut = CatchUp(f, f.src, cut, models...).Position
	models[0].Expect(f, `1|1.250|0.5`, `2|-2.750|NULL`)

	f.exec(`INSERT INTO prices VALUES (3, 100.25, 1.5)`, `DELETE FROM prices WHERE id = 2`)
	CatchUp(f, f.src, cut, models...)
	models[1].Expect(f, `1|1.25|0.5`, `3|100.25|1.5`)
	models[2].Expect(f, `"1"|"1.25"|"0.5"`, `"3"|"100.25"|"1.5"`)

	snap, _ = Snapshot(f, f.src, false, "prices")
	_, err := Copy(f.Context(), snap, narrow)
	must(f, snap.Close())
	for _, err := range []error{models[0].Fault, err} {
		f.expectClass(err, change.BadValue)
		if fault, _ := errors.AsType[*change.Fault](err); fault.Column != "price" || !strings.Contains(err.Error(), "id=3") {
			f.Fatalf("the fault does not name the column price and the key 3: %v", err)
		}
	}
}
