"""The URLs that people paste, on a server with real TLS."""

import ssl
from pathlib import Path

import pytest
import trustme

from queuety_async import IncompatibleDatabase, Queuety, StoreUnavailable, handler
from support.postgres import HOST, Cluster

pytestmark = pytest.mark.stores("postgres")


@handler(name="urls.job")
async def job():
    return {"done": True}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ours")
    trustme.CA().cert_pem.write_to_path(folder / "other")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(folder / "server")
    return folder


@pytest.fixture(scope="module")
def secure(cluster, files):
    """A server that takes only TLS, with a certificate for its address but not for `localhost`."""
    with Cluster() as server:
        server.configure(
            {
                "server.pem": (files / "server").read_bytes(),
                "pg_hba.conf": f"hostssl all all {HOST}/32 trust".encode(),
            },
            "ssl = on\nssl_cert_file = 'server.pem'\nssl_key_file = 'server.pem'",
        )
        yield server


@pytest.fixture(autouse=True)
def system_trusts_our_authority(store, files, monkeypatch):
    monkeypatch.setenv("HOME", str(files))
    monkeypatch.setenv("SSL_CERT_FILE", str(files / "ours"))


async def works(url):
    async with Queuety(url) as q:
        assert await q.result(await q.dispatch(job), timeout=30) == {"done": True}


VERIFYING = [
    "sslmode=require&channel_binding=require",
    "sslmode=verify-full&sslrootcert=system",
    "sslrootcert=system",
    "sslmode=verify-full",
    "ssl=true",
    "sslaccept=strict",
]


@pytest.mark.parametrize(
    "options",
    [
        *VERIFYING,
        "ssl=require&prepared_statement_cache_size=0",
        "sslmode=require&pgbouncer=true&connection_limit=1&connect_timeout=15&supa=base-pooler.x",
        "channel_binding=prefer&gssencmode=disable&keepalives=1&keepalives_idle=30&client_encoding=latin1",
        "options=-c%20statement_timeout%3D5000&target_session_attrs=read-write&application_name=shop",
    ],
)
async def test_pasted_url_connects(secure, options):
    await works(secure.url().replace("postgresql", "postgresql+asyncpg") + "?" + options)


@pytest.mark.parametrize("options", VERIFYING)
async def test_server_that_cannot_prove_who_it_is_is_refused(secure, files, options, monkeypatch):
    with pytest.raises(IncompatibleDatabase, match="certificate could not be verified"):
        await works(f"{secure.url().replace(HOST, 'localhost')}?{options}")
    monkeypatch.setenv("SSL_CERT_FILE", str(files / "other"))
    with pytest.raises(IncompatibleDatabase, match="sslrootcert"):
        await works(f"{secure.url()}?{options}")


async def test_system_without_one_file_of_authorities_still_verifies(secure, files, monkeypatch):
    paths = ssl.get_default_verify_paths()._replace(cafile=None)
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    await works(f"{secure.url()}?sslrootcert=system")
    monkeypatch.setenv("SSL_CERT_FILE", str(files / "other"))
    with pytest.raises(IncompatibleDatabase, match="certificate"):
        await works(f"{secure.url()}?sslrootcert=system")


@pytest.mark.parametrize("mode", ["", "&sslmode=prefer", "&sslmode=require", "&channel_binding=require"])
async def test_root_certificate_is_used_in_any_mode(secure, files, mode):
    await works(f"{secure.url()}?sslrootcert={files / 'ours'}{mode}")
    for name, cause in [("other", "certificate could not be verified"), ("absent", "cannot be read")]:
        with pytest.raises(IncompatibleDatabase, match=cause):
            await works(f"{secure.url()}?sslrootcert={files / name}{mode}")


@pytest.mark.parametrize("options", [*VERIFYING, "ssl=require", "requiressl=1", "ssl_min_protocol_version=TLSv1.3"])
async def test_demand_for_tls_never_falls_back_to_plain_text(database, options):
    with pytest.raises(IncompatibleDatabase, match="does not offer TLS"):
        await works(f"{database}&{options}")


async def test_demand_in_the_environment_counts_too(database, monkeypatch):
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    with pytest.raises(IncompatibleDatabase, match="channel_binding"):
        await works(database)


@pytest.mark.parametrize(
    "options",
    [
        "require_auth=scram-sha-256",
        "gssencmode=require",
        "sslcrldir=/x",
        "sslMode=require",
        "ssl=maybe",
        "ssl=require&sslmode=disable",
        "channel_binding=require&ssl=false",
        "sslmode=require&sslmode=disable",
        "connect_timeout=soon",
        "host=/elsewhere",
    ],
)
def test_option_that_cannot_be_honoured_is_refused_by_name(database, options):
    with pytest.raises(ValueError, match=options.partition("=")[0]):
        Queuety(f"{database}&{options}")


async def test_hosts_are_tried_in_turn_as_sqlalchemy_lists_them(cluster, secure):
    await works(f"postgresql://postgres@/postgres?host={HOST}:{secure.port}&host={HOST}:{cluster.port}&ssl=require")


async def test_connect_timeout_outlasts_the_usual_one(proxy, monkeypatch):
    monkeypatch.setattr("queuety_async.store.postgres.address.PATIENCE", 0, raising=False)
    with pytest.raises(StoreUnavailable, match="in time"):
        await works(proxy.url)
    await works(proxy.url + "&connect_timeout=30")


@pytest.mark.stores("pgbouncer")
async def test_option_that_a_pooler_refuses_is_named(database):
    await works(database + "&pgbouncer=true")
    with pytest.raises(IncompatibleDatabase, match="geqo"):
        await works(database + "&geqo=off")


@pytest.mark.stores("sqlite")
async def test_options_of_a_sqlite_url_are_no_part_of_the_files_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await works("sqlite+aiosqlite:///app.db?timeout=30&check_same_thread=false")
    assert [path.name for path in tmp_path.glob("*") if path.is_file()] == ["app.db"]
    with pytest.raises(ValueError, match="'mode'"):
        Queuety("sqlite:///app.db?mode=ro")
    for mistyped in ("app.db?timeout=30", "sqlite:app.db", "file:app.db?mode=ro"):
        with pytest.raises(ValueError, match="sqlite:///path"):
            Queuety(mistyped)


@pytest.mark.stores("sqlite")
async def test_file_named_with_its_options_is_not_left_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await works(Path("app.db?timeout=30"))
    with pytest.raises(ValueError, match="Rename"):
        Queuety("sqlite:///app.db?timeout=30")
