-- Two other shapes of table, with a backlog in the mix of orders.sql.
--   psql -v table=narrow -v rows=3000000 -f shapes.sql   3 columns and a random uuid key
--   psql -v table=wide -v rows=300000 -f shapes.sql      100 columns
CREATE FUNCTION loaded() RETURNS bigint LANGUAGE sql IMMUTABLE RETURN :rows;
CREATE FUNCTION h(i bigint, salt bigint, n bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
  RETURN (hashint8extended(i, salt) & 9223372036854775807) % n;

SELECT :'table' = 'narrow' AS narrow \gset
\if :narrow
  CREATE FUNCTION key(i bigint) RETURNS uuid LANGUAGE sql IMMUTABLE RETURN md5(i::text)::uuid;
  SELECT 'to_timestamp(1640995200 + i) AS seen_at' AS others \gset
\else
  CREATE FUNCTION key(i bigint) RETURNS bigint LANGUAGE sql IMMUTABLE RETURN i;
  SELECT string_agg(format((ARRAY[
    'h(i,%s,1000000)::int',
    'h(i,%s,1000000000)::float8 / 1000',
    '(h(i,%s,500000) / 100.0)::numeric(12,2)',
    'to_timestamp(1640995200 + h(i,%s,100000000))',
    'h(i,%s,2) = 0',
    '''code-'' || h(i,%s,50)',
    'CASE WHEN h(i,%s,10) < 3 THEN md5(i::text) END'])[1 + c % 7], c) || ' AS c' || c, ', ' ORDER BY c) AS others
  FROM generate_series(3, 100) c \gset
\endif

CREATE TABLE :table AS SELECT key(i) AS id, h(i,1,1000000) AS n, :others FROM generate_series(1, loaded()) i;
ALTER TABLE :table ADD PRIMARY KEY (id);
VACUUM (FREEZE, ANALYZE) :table;

CREATE PROCEDURE transact(t bigint) LANGUAGE sql BEGIN ATOMIC
  INSERT INTO :table SELECT key(i), h(i,1,1000000), :others FROM generate_series(loaded() + 1 + t*50, loaded() + 50 + t*50) i;
  UPDATE :table SET n = n + 1
    WHERE id = ANY(ARRAY(SELECT key(h(t*64+j,21,loaded()/30)*30 + 1 + h(t*64+j,22,29)) FROM generate_series(0,39) j));
  DELETE FROM :table WHERE id = ANY(ARRAY(SELECT key(((t*10+j)*61803 % (loaded()/30) + 1)*30) FROM generate_series(0,9) j));
END;
CREATE PROCEDURE backlog(txns int) LANGUAGE plpgsql AS $$ BEGIN
FOR t IN 0..txns-1 LOOP
  CALL transact(t);
  COMMIT;
END LOOP; END $$;
