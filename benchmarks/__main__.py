"""The benchmark's command line."""

import functools
import itertools
import json
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

import click

from tests.support.postgres import Cluster, ProgramMissing

from . import environment, report
from .measure import MeasurementFailed, measure
from .systems import SYSTEMS, tunings
from .trial import Trial
from .workloads import STORES, WORKLOADS

FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
BACKLOG = 50_000
SECONDS = click.FloatRange(0, min_open=True)


def some_of(flag, choices):
    def parse(context, parameter, text):
        chosen = {click.Choice(list(choices)).convert(name, parameter, context) for name in text.split(",")}
        return [name for name in choices if name in chosen]

    return click.option(flag, default=",".join(choices), callback=parse, help="Separated by commas.")


@click.command(context_settings={"show_default": True})
@some_of("--systems", SYSTEMS)
@some_of("--stores", STORES)
@some_of("--workloads", WORKLOADS)
@click.option("--repeats", default=1, type=click.IntRange(1), help="Measurements to take the median of.")
@click.option("--seconds", default=2.5, type=SECONDS, help="Length of one measurement.")
@click.option("--backlog", default=BACKLOG, type=click.IntRange(1_000, 1_000_000), help="Jobs in the backlog.")
@click.option("--load-seconds", type=SECONDS, help="Time allowed to load it.  [default: 1 for each 7,000 jobs]")
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Where the databases go. Set it if the temporary folder is in memory, where syncing is free.",
)
@click.option("--json", "json_file", type=FILE, help="Save the results here.")
@click.option("--svg", type=FILE, help="Draw the results here.")
@click.option("--from-json", type=click.File(encoding="utf-8"), help="Use saved results instead of measuring.")
def main(json_file, svg, from_json, **options):
    """Measure queuety-async beside its peers and print the results as Markdown."""
    results = json.load(from_json) if from_json else run(**options)
    click.echo(report.markdown(results))
    if json_file:
        json_file.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    if svg:
        from .chart import draw

        draw(results, svg)
    if any("error" in measurement for measurement in results["measurements"]):
        raise click.ClickException("Some measurements failed.")


def run(systems, stores, workloads, repeats, seconds, backlog, load_seconds, folder):
    load_seconds = load_seconds or max(5, backlog / 7_000)
    # Systems take turns within each repeat, so that a slow spell of the machine falls on all of them.
    plan = [
        {"store": store, "workload": workload, "system": system}
        for store, workload, _, system in itertools.product(stores, workloads, range(repeats), systems)
        if store in SYSTEMS[system].stores and WORKLOADS[workload].kind in SYSTEMS[system].kinds
    ]
    if not plan:
        raise click.UsageError("None of these systems runs these workloads on these stores.")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        results = environment.describe(Path(scratch), systems)
    with ExitStack() as stack:
        cluster = None
        if "postgres" in stores:
            try:
                cluster = stack.enter_context(Cluster(durable=True, parent=folder))
            except ProgramMissing as missing:
                raise click.ClickException(f"{missing} Or pass --stores sqlite.") from None
            results["versions"]["PostgreSQL"] = cluster.sql("SHOW server_version").split()[0]
        asked = {"seconds": seconds, "backlog": backlog, "load_seconds": load_seconds}
        # A long backlog takes minutes to load, which is too much to spend on each setting.
        share = min(1, BACKLOG / backlog)
        brief = asked | {"backlog": round(backlog * share), "load_seconds": load_seconds * share}
        tried = []

        @functools.cache
        def best_tuning(store, workload, system):
            """Chosen by measurements of its own: the best of several noisy figures would be too good."""
            choices = tunings(system, store, workload)
            if len(choices) == 1:
                return choices[0]
            found = [take(cluster, folder, store, workload=workload, system=system, tuning=t, **brief) for t in choices]
            tried.extend(found)
            best = min if WORKLOADS[workload].lower_is_better else max
            worked = [each for each in found if each["value"] is not None]
            return best(worked, key=lambda each: each["value"], default=found[0])["tuning"]

        measurements = [take(cluster, folder, **entry, tuning=best_tuning(**entry), **asked) for entry in plan]
    return results | {
        "options": {"repeats": repeats, "seconds": seconds, "backlog": backlog},
        "measurements": measurements,
        "tried": tried,
    }


def take(cluster, folder, store, *, workload, system, tuning, **sizes):
    with empty_database(cluster if store == "postgres" else None, folder) as database:
        try:
            found = asdict(measure(Trial(system, workload, database, tuning=tuning, **sizes)))
        except MeasurementFailed as failure:
            found = {"value": None, "error": str(failure)}
    label = f"{store} {workload} {system} {report.tuned(tuning)}".strip()
    click.echo(f"{label}: {report.figure(found['value'])}", err=True)
    return {"store": store, "workload": workload, "system": system, "tuning": tuning, **found}


@contextmanager
def empty_database(cluster, folder):
    if cluster is None:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield str(Path(scratch) / "bench.db")
    else:
        url = cluster.new_database()
        yield url
        # Left in place, it would be vacuumed and checkpointed during the next system's turn.
        cluster.sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


if __name__ == "__main__":
    main()
