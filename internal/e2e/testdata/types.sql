-- Sample values of each type. "plain" gets a column and an array column for each type that
-- has a binary form, and "printed" for each of the others. Calling fill(n) adds rows from id n.
CREATE TYPE mood AS ENUM ('ok', 'so "so"');
CREATE DOMAIN counter AS int CHECK (VALUE >= 0);
CREATE TYPE item AS (n int, label text, moods mood[]);
CREATE EXTENSION hstore;

CREATE SCHEMA hidden;
CREATE TABLE hidden.samples (home text, type text, inputs text[]);
INSERT INTO hidden.samples SELECT 'plain', * FROM (VALUES
  ('bool', ARRAY['t', 'f']),
  ('int2', '{-32768,32767}'), ('int4', '{-2147483648,0}'), ('int8', '{9007199254740993,-9223372036854775808}'),
  ('oid', '{4294967295}'), ('xid', '{3}'), ('cid', '{7}'),
  ('float4', '{0.1,-0,NaN,1e-45}'), ('float8', '{0.30000000000000004,5e-324,Infinity,NaN}'),
  ('numeric', '{1e-45,100000000000000000000000000000000000000000000000001,Infinity,NaN}'),
  ('numeric(8,3)', '{-99999.999,0.001}'), ('numeric(18,2)', '{9999999999999999.99}'),
  ('numeric(38,10)', '{-9999999999999999999999999999.9999999999,1.5}'), ('money', '{-1234.5}'),
  ('date', '{infinity,-infinity,"0044-03-15 BC",12026-01-01}'),
  ('timestamp', '{infinity,"0044-03-15 01:02:03.000004 BC",12026-01-01,"2024-02-01 09:00:00.0007"}'),
  ('timestamptz', '{-infinity,"0044-03-15 00:00+00 BC","12026-01-01 00:00+00","2024-10-27 01:30+01"}'),
  ('time', '{24:00,01:02:03.000004}'), ('timetz', '{12:00+05:45}'), ('interval', '{"-1 mon 2 days -3 hours",0}'),
  ('bytea', ARRAY['\x00ff5c', '']), ('uuid', '{01234567-89ab-cdef-fedc-ba9876543210}'),
  ('text', ARRAY['', 'NULL', E'é€😀\t\n\\"']), ('varchar(9)', '{" a "}'), ('char(4)', '{ab}'), ('name', '{n}'), ('"char"', '{c}'),
  ('refcursor', '{c}'), ('json', ARRAY['{"b": 1.50,  "b": null}', 'null']), ('jsonb', ARRAY['{"b": 1e40, "a": ["é"]}']),
  ('jsonpath', ARRAY['$.a[*] ? (@ > 1)']), ('xml', ARRAY['<a b="é">&amp;</a>']),
  ('inet', '{1.2.3.4,::ffff:1.2.3.4/100}'), ('cidr', '{10.0.0.0/8}'), ('macaddr', '{08:00:2b:01:02:ff}'), ('macaddr8', '{08:00:2b:01:02:03:04:ff}'),
  ('bit(3)', '{101}'), ('varbit', '{"",100000011}'), ('tsvector', ARRAY['a:1A b']),
  ('int4range', ARRAY['[1,5]', 'empty']), ('int8range', ARRAY['(,9007199254740993)']), ('numrange', ARRAY['(1.50,2]']),
  ('daterange', ARRAY['[2020-01-02,infinity]']), ('tsrange', ARRAY['[2020-01-02,)']), ('tstzrange', ARRAY['[2020-01-02 00:00+02,)']),
  ('int4multirange', ARRAY['{}', '{(,1),[3,4]}']), ('int8multirange', ARRAY['{[1,2]}']), ('nummultirange', ARRAY['{(1.0,2.00]}']),
  ('datemultirange', ARRAY['{[2020-01-02,)}']), ('tsmultirange', ARRAY['{[2020-01-02,)}']), ('tstzmultirange', ARRAY['{[2020-01-02 00:00+02,)}']),
  ('mood', ARRAY['so "so"']), ('counter', '{7}'), ('item', ARRAY['(1,"a ""b",{ok})', '(,,)'])
) s;
INSERT INTO hidden.samples SELECT 'printed', type, ARRAY[input] FROM (VALUES
  ('point', '(0.30000000000000004,1e23)'), ('line', '{1,2,3}'), ('lseg', '[(0,0),(1,1)]'), ('box', '(1,1),(0,0)'), ('path', '[(0,0),(1,1)]'),
  ('polygon', '((0,0),(1,1),(1,0))'), ('circle', '<(0,0),1>'), ('tsquery', 'a & !b'), ('pg_lsn', '1/A'), ('tid', '(1,2)'),
  ('xid8', '18446744073709551615'), ('pg_snapshot', '10:20:11'), ('txid_snapshot', '10:20:'), ('int2vector', '1 2'), ('oidvector', '1 2'),
  ('aclitem', '=r/pg_monitor'), ('regclass', 'hidden.samples'), ('regcollation', '"C"'), ('regconfig', 'english'), ('regdictionary', 'simple'),
  ('regnamespace', 'public'), ('regoper', '||/'), ('regoperator', '+(int,int)'), ('regproc', 'now'), ('regprocedure', 'abs(int)'),
  ('regrole', 'pg_monitor'), ('regtype', 'mood'), ('hstore', 'a=>1, b=>NULL')
) s (type, input);

CREATE TABLE plain (id int PRIMARY KEY);
CREATE TABLE printed (id int PRIMARY KEY);
DO $$ DECLARE s record; BEGIN
  FOR s IN TABLE hidden.samples LOOP
    EXECUTE format('ALTER TABLE %I ADD %I %s, ADD %I %3$s[]', s.home, s.type, s.type, s.type || ' list');
  END LOOP;
END $$;

-- The fifth row is all NULL, and its lists are empty.
CREATE PROCEDURE fill(target text, first int) LANGUAGE plpgsql AS $$ BEGIN
  FOR i IN 1..5 LOOP
    EXECUTE (SELECT format('INSERT INTO %I (id, %s) VALUES (%s, %s)', target, string_agg(format('%I, %I', type, type || ' list'), ', '), first + i,
      string_agg(format('%L::%s, ', inputs[i], type) ||
        CASE i WHEN 5 THEN '''{}''' ELSE format('ARRAY[%L::%s, NULL]::%2$s[]', inputs[i], type) END, ', '))
      FROM hidden.samples WHERE home = target);
  END LOOP;
END $$;

-- Arrays that no list can hold.
CREATE TABLE shapes (id serial PRIMARY KEY, grid int[][], shifted int[]);
INSERT INTO shapes (grid, shifted) VALUES ('{{7,NULL},{8,9}}', '[0:1]={5,6}'), ('{}', NULL);

DO $$ DECLARE setting text; BEGIN
  FOREACH setting IN ARRAY ARRAY['DateStyle = ''SQL, DMY''', 'bytea_output = escape', 'extra_float_digits = -3',
    'IntervalStyle = sql_standard', 'TimeZone = ''Asia/Kathmandu'''] LOOP
    EXECUTE format('ALTER DATABASE %I SET %s', current_database(), setting);
  END LOOP;
END $$;
