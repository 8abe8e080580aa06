-- Benchmark workload (PostgreSQL 15, wal_level=logical). Deterministic.
--   psql -v rows=3000000 -f orders.sql   creates and fills orders, and defines the procedures
--   psql -c 'CALL backlog(10000)'        10,000 transactions x 100 rows = 1,000,000 changes
-- Every transaction: 50 inserts, 40 updates, 10 deletes. Update keys are uniformly random (with
-- repeats) over the original keys that are never deleted; delete keys are scattered over the whole
-- key range (ids divisible by 30, in a permuted order), so every statement hits and the count is exact.
CREATE TABLE orders (
  id bigint NOT NULL, customer_id integer NOT NULL, amount numeric(12,2) NOT NULL, weight float8 NOT NULL,
  is_gift boolean NOT NULL, order_date date NOT NULL, updated_at timestamptz NOT NULL, ref uuid NOT NULL,
  status text NOT NULL, address text NOT NULL, attrs jsonb NOT NULL, coupon text);
CREATE FUNCTION loaded() RETURNS bigint LANGUAGE sql IMMUTABLE RETURN :rows;
CREATE FUNCTION h(i bigint, salt bigint, n bigint) RETURNS bigint LANGUAGE sql IMMUTABLE PARALLEL SAFE
  AS $$ SELECT (hashint8extended(i, salt) & 9223372036854775807) % n $$;
CREATE FUNCTION gen(lo bigint, hi bigint) RETURNS SETOF orders LANGUAGE sql STABLE AS $$
SELECT i, (1+h(i,1,500000))::int, (h(i,2,500000)/100.0)::numeric(12,2), h(i,3,1000000000)::float8/1e7, h(i,4,10)=0,
  date '2022-01-01' + (i/3000)::int,
  timestamptz '2022-01-01 00:00:00+00' + (i*28.8 + h(i,5,86400000000)/1e6)::float8 * interval '1 second',
  md5(i::text)::uuid,
  ('{new,paid,packed,shipped,delivered,returned}'::text[])[1+h(i,6,6)],
  ('{James,Mary,Robert,Patricia,Wei,Fatima,Carlos,Olga,Hiroshi,Amara,Liam,Sofia,Noah,Priya,Mateo,Ingrid}'::text[])[1+h(i,7,16)] || ' ' ||
  ('{Smith,Johnson,Garcia,Nguyen,Okafor,Petrov,Tanaka,Schneider,Rossi,Patel,Andersson,Kowalski,Haddad,Silva,Dubois,Murphy}'::text[])[1+h(i,8,16)] || ', ' ||
  (1+h(i,9,9999))::text || ' ' ||
  ('{Maple,Oak,Washington,Lakeview,Hillcrest,Sunset,Riverside,Highland,Franklin,Chestnut,Lincoln,Meadow,Prospect,Willow,Harbor,Orchard}'::text[])[1+h(i,10,16)] || ' ' ||
  ('{Street,Avenue,Boulevard,Road,Lane,Drive}'::text[])[1+h(i,11,6)] || ', Apt ' || (1+h(i,12,900))::text || ', ' ||
  ('{Springfield IL,Portland OR,Austin TX,Madison WI,Denver CO,Raleigh NC,Columbus OH,Sacramento CA,Boston MA,Tampa FL,Tucson AZ,Albany NY}'::text[])[1+h(i,13,12)] || ' ' ||
  (10000+h(i,14,89999))::text || ', tel ' || (2000000000+h(i,15,7999999999))::text,
  jsonb_build_object('channel', ('{web,ios,android,store}'::text[])[1+h(i,16,4)], 'items', 1+h(i,17,9), 'sku', 'SKU-' || h(i,18,100000)::text),
  CASE WHEN h(i,19,10) < 3 THEN 'SAVE' || h(i,20,1000)::text END
FROM generate_series(lo, hi) i $$;
INSERT INTO orders SELECT * FROM gen(1, loaded());
ALTER TABLE orders ADD PRIMARY KEY (id);
VACUUM (FREEZE, ANALYZE) orders;
CREATE PROCEDURE backlog(txns int) LANGUAGE plpgsql AS $$
DECLARE ks bigint[]; BEGIN
FOR t IN 0..txns-1 LOOP
  INSERT INTO orders SELECT * FROM gen(loaded() + 1 + t*50, loaded() + 50 + t*50);
  SELECT array_agg(k) INTO ks FROM (SELECT k FROM (SELECT k, min(j) j FROM
    (SELECT j, h(t*64+j,21,loaded()/30)*30 + 1 + h(t*64+j,22,29) k FROM generate_series(0,43) j) a GROUP BY k) b ORDER BY j LIMIT 40) c;
  UPDATE orders SET status = ('{paid,packed,shipped,delivered,returned}'::text[])[1+h(id+t,23,5)], amount = amount + 1.25,
    updated_at = timestamptz '2026-01-01 00:00:00+00' + t * interval '1.000123 second' WHERE id = ANY(ks);
  SELECT array_agg(((t*10+j)::bigint*61803 % (loaded()/30) + 1)*30) INTO ks FROM generate_series(0,9) j;
  DELETE FROM orders WHERE id = ANY(ks);
  COMMIT;
END LOOP; END $$;
-- 1,000 changes in the same mix, to run after the backlog.
CREATE FUNCTION random_keys(salt bigint, n int) RETURNS bigint[] LANGUAGE sql AS $$
SELECT ARRAY(SELECT id FROM orders WHERE id = ANY(ARRAY(SELECT 1 + h(j,salt,loaded()) FROM generate_series(1,n*2) j))
  ORDER BY h(id,salt,1000000) LIMIT n) $$;
CREATE PROCEDURE scatter(round int) LANGUAGE plpgsql AS $$
DECLARE ks bigint[]; BEGIN
  INSERT INTO orders SELECT * FROM gen(loaded()*2 + 1 + round*500, loaded()*2 + 500 + round*500);
  ks := random_keys(100 + round*2, 400);
  ASSERT cardinality(ks) = 400;
  UPDATE orders SET status = 'returned', amount = amount + 1.25 WHERE id = ANY(ks);
  ks := random_keys(101 + round*2, 100);
  ASSERT cardinality(ks) = 100;
  DELETE FROM orders WHERE id = ANY(ks);
END $$;
