"""Keeping other roles out of what we create in `public`, which some hosts serve to anonymous callers."""

from __future__ import annotations

from collections.abc import Iterable

from queuety_async.store.postgres import dialect

# A grant does not record where it came from. So one to everybody, or to a role that the owner's default privileges
# name, is taken to be automatic, and any other to be meant. Whoever may still write runs needs the functions.
_REVOKE = """
DECLARE
    spared text[] = ARRAY[{spared}]::text[];
    home oid = (SELECT oid FROM pg_namespace WHERE nspname = 'public');
    statement text;
BEGIN
    FOR statement IN
        SELECT DISTINCT format(
            'REVOKE ALL ON %s FROM %s CASCADE', target, coalesce(nullif(held.grantee, 0)::regrole::text, 'PUBLIC'))
        FROM (
            SELECT relname, 'TABLE ' || oid::regclass, relkind, relowner, relacl
            FROM pg_class WHERE relnamespace = home AND relkind IN ('r', 'S')
            UNION ALL
            SELECT proname, 'FUNCTION ' || oid::regprocedure, 'f', proowner, coalesce(proacl, acldefault('f', proowner))
            FROM pg_proc WHERE pronamespace = home
        ) ours(name, target, kind, owner, acl), aclexplode(acl) held
        WHERE starts_with(name, 'queuety_') AND name <> ALL(spared) AND pg_has_role(owner, 'USAGE')
            AND held.grantee <> owner AND (held.grantee = 0 OR held.grantee IN (
                SELECT (aclexplode(defaclacl)).grantee FROM pg_default_acl
                WHERE defaclrole = owner AND defaclobjtype = kind AND defaclnamespace IN (0, home)))
    LOOP EXECUTE statement; END LOOP;
    FOR statement IN
        SELECT format('GRANT EXECUTE ON FUNCTION %s TO %s', p.oid::regprocedure, held.grantee::regrole)
        FROM pg_proc p, pg_class c, aclexplode(relacl) held
        WHERE pronamespace = home AND starts_with(proname, 'queuety_') AND proname <> ALL(spared)
            AND pg_has_role(proowner, 'USAGE') AND c.oid = 'public.queuety_runs'::regclass
            AND held.privilege_type = 'INSERT' AND held.grantee <> 0
    LOOP EXECUTE statement; END LOOP;
END"""


def statement(spared: Iterable[str] = ()) -> str:
    """Takes the automatic grants off our tables, sequences and functions in `public`, but for those named."""
    return "DO " + dialect.literal(_REVOKE.format(spared=", ".join(map(dialect.literal, spared))))


LIKE_RUNS = "DO " + dialect.literal("""
DECLARE statement text;
BEGIN
    FOR statement IN
        SELECT format('GRANT %s ON queuety_usage, queuety_tags, queuety_failures TO %s',
            held.privilege_type, held.grantee::regrole)
        FROM pg_class, aclexplode(relacl) held WHERE oid = 'queuety_runs'::regclass AND held.grantee <> 0
    LOOP EXECUTE statement; END LOOP;
END""")
