package postgres

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// environment is the role and the publication that tables are judged against.
// The exported fields are the columns of environmentQuery.
type environment struct {
	Version int
	Role    string
	Origin  string
	// MayCreate is set if the role can make a publication, and owns a table to put in it.
	MayCreate bool

	Publication                            uint32 // 0 if there is none
	PublicationXmin                        string
	MayAlter, AllTables                    bool
	AllOperations, ViaRoot, StoredIncluded bool

	name  string
	given bool // by the setting
}

const environmentQuery = `
SELECT current_setting('server_version_num')::int, current_user, ` + origin + `,
  has_database_privilege(current_database(), 'CREATE') AND EXISTS (
    SELECT FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence <> 't' AND pg_has_role(relowner, 'USAGE')),
  coalesce(p.oid, 0), coalesce(p.xmin::text, ''), pg_has_role(p.pubowner, 'USAGE') IS TRUE, p.puballtables IS TRUE,
  (p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate) IS TRUE, p.pubviaroot IS TRUE,
  (to_jsonb(p)->>'pubgencols' = 's') IS TRUE
FROM (SELECT) one LEFT JOIN pg_publication p ON p.pubname = $1`

func (s *source) readEnvironment(ctx context.Context, conn *pgx.Conn) (*environment, error) {
	rows, err := collect[environment](ctx, conn, environmentQuery, s.publication)
	if err != nil {
		return nil, fmt.Errorf("read the publication from the catalog: %w", err)
	}
	e := &rows[0]
	e.name, e.given = s.publication, s.dbaPublication
	return e, nil
}

// ours reports whether we keep the publication, or will make it.
func (e *environment) ours() bool {
	if e.Publication == 0 {
		return !e.given && e.MayCreate
	}
	return !e.given && e.MayAlter && !e.AllTables
}

// theirs reports whether the publication is a DBA's. With neither, one has yet to make it.
func (e *environment) theirs() bool { return e.Publication != 0 && !e.ours() }

func (e *environment) publishesStored() bool {
	return e.Version >= 180000 && (e.StoredIncluded || !e.theirs())
}

func (e *environment) includes(r *relation) bool {
	return e.AllTables || r.Listing != 0 || r.BySchema != ""
}

// unpublished says why the publication will not carry all changes of a table that is fit for it.
func (e *environment) unpublished(r *relation) (why, fix string) {
	alter, name := "ALTER PUBLICATION "+quote(e.name), fmt.Sprintf("the publication %q", e.name)
	add := alter + " ADD TABLE ONLY " + r.quoted() + ";"
	if e.ours() && !r.Owned && (r.Listing == 0 || r.Partial) {
		return "the role does not own it, and so cannot publish it", "ALTER TABLE " + r.quoted() + " OWNER TO " + quote(e.Role) + ";"
	}
	if !e.theirs() {
		return "", ""
	}
	var fixes []string
	if !e.AllOperations {
		why, fixes = name+" leaves out some kinds of change", []string{alter + " SET (" + allOperations + ");"}
	}
	if r.Kind == "p" && !e.ViaRoot {
		why, fixes = name+" publishes partitions, and not their table", append(fixes, alter+" SET ("+viaRoot+");")
	}
	if r.Partial {
		why, fixes = name+" has a row filter or a column list for it", append(fixes, alter+" DROP TABLE ONLY "+r.quoted()+";", add)
	} else if !e.includes(r) {
		why, fixes = name+" lacks it", append(fixes, add)
	}
	return why, strings.Join(fixes, "\n")
}

const (
	allOperations = "publish = 'insert, update, delete, truncate'"
	viaRoot       = "publish_via_partition_root = true"
)

func (e *environment) options() string {
	if e.Version >= 180000 {
		return "(" + allOperations + ", " + viaRoot + ", publish_generated_columns = stored)"
	}
	return "(" + allOperations + ", " + viaRoot + ")"
}

func (e *environment) setOptions() string {
	return "ALTER PUBLICATION " + quote(e.name) + " SET " + e.options() + ";"
}

func (e *environment) create(tables []connector.Table) string {
	var list string
	if len(tables) > 0 {
		list = " FOR TABLE " + strings.Join(onlyEach(tables), ", ")
	}
	return "CREATE PUBLICATION " + quote(e.name) + list + " WITH " + e.options() + ";"
}

func onlyEach(tables []connector.Table) []string {
	var names []string
	for _, t := range tables {
		names = append(names, "ONLY "+quote(t.Name.Schema, t.Name.Table))
	}
	return names
}

// missing returns the problem of a publication that only a DBA can make.
func (e *environment) missing(tables []connector.Table) []connector.Finding {
	if e.ours() || e.theirs() {
		return nil
	}
	text := fmt.Sprintf("the publication %q does not exist", e.name)
	if !e.given {
		text += fmt.Sprintf(", and the role %q cannot make it, which takes CREATE on the database and ownership of the tables", e.Role)
	}
	return []connector.Finding{{Blocking: true, Text: text, Fix: e.create(byLog(tables))}}
}

func byLog(tables []connector.Table) []connector.Table {
	return slices.DeleteFunc(slices.Clone(tables), func(t connector.Table) bool { return t.Capture != connector.ByLog })
}

// listing is a table that the publication names.
type listing struct {
	OID     uint32
	Name    string
	Partial bool
}

// publish makes our publication list exactly these tables. It keeps the entries
// that are right, since a new entry costs its table a reload.
func (s *source) publish(ctx context.Context, e *environment, tables []connector.Table) error {
	var listings []listing
	err := s.ask(ctx, func(ctx context.Context, conn *pgx.Conn) (err error) {
		listings, err = collect[listing](ctx, conn, `SELECT prrelid, 'ONLY ' || prrelid::regclass, `+partialListing+`
			FROM pg_publication_rel r WHERE prpubid = $1`, e.Publication)
		return err
	})
	if err != nil {
		return err
	}
	lacking := map[uint32]bool{}
	for _, t := range tables {
		lacking[oidOf(t.Schema)] = true
	}
	var drop, statements []string
	for _, l := range listings {
		if lacking[l.OID] && !l.Partial {
			delete(lacking, l.OID)
		} else {
			drop = append(drop, l.Name)
		}
	}
	add := onlyEach(slices.DeleteFunc(slices.Clone(tables), func(t connector.Table) bool { return !lacking[oidOf(t.Schema)] }))

	// Each statement is a transaction, so that few locks are held at once.
	alter := func(verb string, names []string) {
		for some := range slices.Chunk(names, 200) {
			statements = append(statements, "ALTER PUBLICATION "+quote(e.name)+verb+strings.Join(some, ", "))
		}
	}
	alter(" DROP TABLE ", drop)
	if e.Publication == 0 {
		statements = append(statements, e.create(nil))
	} else if !e.AllOperations || !e.ViaRoot || e.StoredIncluded != e.publishesStored() {
		statements = append(statements, e.setOptions())
	}
	alter(" ADD TABLE ", add)
	for _, sql := range statements {
		if err := s.exec(ctx, sql); err != nil {
			return fmt.Errorf("change the publication %q: %w", e.name, err)
		}
	}
	return nil
}

func (s *source) Retain(ctx context.Context, tables []connector.Table) (change.Position, error) {
	s.retaining.Lock()
	defer s.retaining.Unlock()
	// Since the caller's discovery, a table may have become one that publishing would break.
	e, tables, err := s.discover(ctx, among(namesOf(tables)))
	if err != nil {
		return change.Position{}, err
	}
	sl, err := s.prepareSlot(ctx, e, tables)
	if err == nil && e.ours() {
		err = s.publish(ctx, e, byLog(tables))
	}
	if err == nil && !sl.Exists {
		sl.Confirmed, err = s.createMainSlot(ctx)
	}
	if err != nil {
		return change.Position{}, err
	}
	here, err := s.identify(ctx)
	return point{lineage: here.lineage, at: sl.Confirmed, quiet: sl.Confirmed}.position(), err
}

func namesOf(tables []connector.Table) []change.Name {
	var names []change.Name
	for _, t := range tables {
		names = append(names, t.Name)
	}
	return names
}

func among(names []change.Name) func(change.Name) bool {
	set := map[change.Name]bool{}
	for _, name := range names {
		set[name] = true
	}
	return func(name change.Name) bool { return set[name] }
}

// Remove goes by our own name, so it also finds what was made before a setting named a DBA's.
func (s *source) Remove(ctx context.Context) ([]string, error) {
	var removed []string
	if !s.dbaSlot || s.slot != s.ownName {
		if err := s.abortOwnSlot(ctx); err != nil {
			return nil, err
		}
		dropped, err := s.dropOwnSlot(ctx)
		if err != nil {
			return nil, err
		}
		if dropped {
			removed = append(removed, "replication slot "+s.ownName)
		}
	}
	var ours bool
	err := s.askRow(ctx, `SELECT EXISTS (SELECT FROM pg_publication WHERE pubname = $1 AND pg_has_role(pubowner, 'USAGE') AND NOT puballtables)`,
		[]any{s.ownName}, &ours)
	if err != nil || !ours || s.dbaPublication && s.publication == s.ownName {
		return removed, err
	}
	if err := s.exec(ctx, "DROP PUBLICATION IF EXISTS "+quote(s.ownName)); err != nil {
		return removed, err
	}
	return append(removed, "publication "+s.ownName), nil
}
