package postgres

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

func (s *source) Check(ctx context.Context, tables []connector.Table, follow bool) ([]connector.Finding, error) {
	e, tables, err := s.discover(ctx, among(namesOf(tables)))
	if err != nil {
		return nil, err
	}
	var findings []connector.Finding
	if follow && len(byLog(tables)) > 0 {
		sl, err := s.readSlot(ctx, s.slot)
		if err != nil {
			return nil, err
		}
		if findings, err = s.checkLog(ctx, sl); err != nil {
			return nil, err
		}
		findings = append(findings, e.missing(tables)...)
	}
	for _, t := range tables {
		if t.Fault != nil {
			findings = append(findings, connector.Finding{Blocking: true, Text: t.Fault.Error(), Fix: change.FixOf(t.Fault)})
		}
	}
	return findings, nil
}

// logSettings is a row of logSettingsQuery.
type logSettings struct {
	Role                           string
	Standby, RDS                   bool
	MayReplicate, MayEmit          bool
	Level                          string
	Slots, Senders                 int
	SlotsInUse, SendersInUse, Keep int
	Emit                           string
}

const logSettingsQuery = `
SELECT current_user, pg_is_in_recovery(), rds IS NOT NULL,
  r.rolsuper OR r.rolreplication OR pg_has_role(rds, 'USAGE') IS TRUE, has_function_privilege(p.oid, 'EXECUTE'),
  current_setting('wal_level'), current_setting('max_replication_slots')::int, current_setting('max_wal_senders')::int,
  (SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM pg_stat_replication),
  (SELECT setting::int FROM pg_settings WHERE name = 'max_slot_wal_keep_size'), p.oid::regprocedure::text
FROM pg_roles r, to_regrole('rds_replication') rds, pg_proc p
WHERE r.rolname = current_user AND p.proname = 'pg_logical_emit_message' AND p.proargtypes[2] = 'text'::regtype`

// checkLog returns what stands in the way of reading the log, given the slot as it is.
func (s *source) checkLog(ctx context.Context, sl slot) ([]connector.Finding, error) {
	var rows []logSettings
	err := s.ask(ctx, func(ctx context.Context, conn *pgx.Conn) (err error) {
		rows, err = collect[logSettings](ctx, conn, logSettingsQuery)
		return err
	})
	if err != nil {
		return nil, err
	}
	var findings []connector.Finding
	add := func(applies, blocking bool, text, fix string) {
		if applies {
			findings = append(findings, connector.Finding{Blocking: blocking, Text: text, Fix: fix})
		}
	}
	l := rows[0]
	role := quote(l.Role)
	// The statement is for a server of one's own, and the comment for RDS, which refuses it.
	either := func(statement, onRDS string) string {
		if l.RDS {
			return onRDS
		}
		return statement + " -- on Amazon RDS and Aurora: " + onRDS
	}
	restartWith := func(setting string, value any, onRDS string) string {
		return either(fmt.Sprintf("ALTER SYSTEM SET %s = %v; -- then restart the server", setting, value),
			"set "+onRDS+" in the parameter group, and reboot")
	}
	raise := func(setting string, from int) string {
		return restartWith(setting, from+10, fmt.Sprintf("%s = %d", setting, from+10))
	}

	add(l.Standby, true, "the server is a standby", "connect to the primary, or copy once with `--load initial`")
	add(l.Level != "logical", true, "wal_level is "+l.Level+", and must be logical", restartWith("wal_level", "logical", "rds.logical_replication = 1"))
	add(!l.MayReplicate, true, fmt.Sprintf("the role %q may not replicate", l.Role), either("ALTER ROLE "+role+" REPLICATION;", "GRANT rds_replication TO "+role+";"))
	add(!l.MayEmit, true, fmt.Sprintf("the role %q may not mark a place in the log", l.Role), "GRANT EXECUTE ON FUNCTION "+l.Emit+" TO "+role+";")

	needed := 2
	if sl.Exists {
		needed = 1
	}
	add(l.Slots-l.SlotsInUse < needed, !sl.usable(),
		fmt.Sprintf("%d of %d replication slots are in use, and a load needs %d more", l.SlotsInUse, l.Slots, needed), raise("max_replication_slots", l.Slots))
	free := l.Senders - l.SendersInUse
	add(free < 2, free < 1 && sl.Holder == "",
		fmt.Sprintf("%d of %d WAL senders are in use; the stream needs one, and a load beside it another", l.SendersInUse, l.Senders), raise("max_wal_senders", l.Senders))

	name := "the replication slot " + s.slot
	create := "SELECT pg_create_logical_replication_slot(" + literal(s.slot) + ", 'pgoutput');"
	add(sl.Exists && !sl.Suits, true, name+" is not a pgoutput slot of this database without two-phase decoding", "name another in the setting `slot`")
	add(s.dbaSlot && !sl.Exists, true, name+" does not exist", create)
	add(s.dbaSlot && sl.Suits && sl.Lost, true, name+" has lost its log; with a new one the tables are reloaded",
		"SELECT pg_drop_replication_slot("+literal(s.slot)+");\n"+create)
	add(!s.dbaSlot && sl.Suits && sl.Lost, false, name+" has lost its log, so the next run reloads every table", "")
	add(l.Keep < 0, false, "max_slot_wal_keep_size has no limit, so a stopped pipeline retains log until the disk is full or `tailrace remove` is run",
		either("ALTER SYSTEM SET max_slot_wal_keep_size = '50GB';\nSELECT pg_reload_conf();", "set max_slot_wal_keep_size in the parameter group"))
	return findings, nil
}
