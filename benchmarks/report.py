"""A run's results as Markdown."""

import statistics
from dataclasses import dataclass

from .systems import FUNCTIONS, OURS, SYSTEMS
from .workloads import STORES, WORKLOADS, Workload


@dataclass(frozen=True)
class Row:
    """One workload on one store: each system's median over the repeats, or None if any of them failed."""

    workload: Workload
    store: str
    values: dict[str, float | None]
    marked: set[str]

    @property
    def ratio(self) -> float | None:
        """How many times better we did than the best peer. A peer that failed may have been the best."""
        peers = [value for system, value in self.values.items() if system not in (OURS, FUNCTIONS)]
        if not peers or None in peers or not (ours := self.values.get(OURS)):
            return None
        return min(peers) / ours if self.workload.lower_is_better else ours / max(peers)

    def cell(self, system: str) -> str:
        """For functions, with how they do as a share of the builder."""
        value, ours = self.values[system], self.values.get(OURS)
        if system == FUNCTIONS and value and ours:
            return f"{figure(value)} ({ours / value if self.workload.lower_is_better else value / ours:.0%})"
        return figure(value) + "†" * (system in self.marked)


def rows(results: dict, store: str, kind: str) -> list[Row]:
    found = []
    for name, workload in WORKLOADS.items():
        mine = [m for m in results["measurements"] if (m["store"], m["workload"]) == (store, name)]
        if mine and workload.kind == kind:
            samples = {m["system"]: [o["value"] for o in mine if o["system"] == m["system"]] for m in mine}
            medians = {system: None if None in s else statistics.median(s) for system, s in samples.items()}
            found.append(Row(workload, store, medians, {m["system"] for m in mine if m.get("shortfall")}))
    return found


def sections(results: dict) -> dict[str, list[Row]]:
    every = {
        f"{kind.capitalize()} on {title}": rows(results, store, kind)
        for kind in ("workflows", "jobs")
        for store, title in STORES.items()
    }
    return {title: section for title, section in every.items() if section}


def figure(value: float | None) -> str:
    if value is None:
        return "failed"
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def tuned(tuning: dict) -> str:
    return " ".join(f"{name}={value}" for name, value in tuning.items())


def table(section: list[Row]) -> list[str]:
    systems = list(section[0].values)
    lines = [
        ["Workload", *(SYSTEMS[system].title for system in systems), "Ratio", "Target"],
        ["---", *["---:"] * (len(systems) + 2)],
    ]
    for row in section:
        target = row.workload.targets.get(row.store)
        missed = target and row.ratio and row.ratio < target
        lines.append(
            [
                f"{row.workload.title}, {row.workload.unit}",
                *map(row.cell, systems),
                f"{row.ratio:.2f}x" if row.ratio else "",
                (f"{target:g}x" if target else "") + (" (missed)" if missed else ""),
            ]
        )
    return [f"| {' | '.join(cells)} |" for cells in lines]


def markdown(results: dict) -> str:
    options, measurements = results["options"], results["measurements"]
    lines = []
    for title, section in sections(results).items():
        lines += [f"### {title}", "", *table(section), ""]
    lines += [
        f"The ratio is to the best peer in the row. Each figure is the median of {options['repeats']} "
        f"measurement(s) of {options['seconds']:g} s.",
        "",
        f"- Hardware: {results['hardware']}.",
        f"- Versions: {', '.join(f'{name} {number}' for name, number in results['versions'].items())}.",
    ]
    for name in dict.fromkeys(m["system"] for m in measurements):
        seen = {m["durability"] for m in measurements if m["system"] == name and "durability" in m}
        checked = f" Checked: {'; '.join(sorted(seen))}." if seen else ""
        lines.append(f"- {SYSTEMS[name].title}: {SYSTEMS[name].settings}{checked}")
        chosen = {
            f"{m['workload']} on {STORES[m['store']]}": tuned(m["tuning"])
            for m in measurements
            if m["system"] == name and m.get("tuning")
        }
        if chosen:
            lines.append(f"  Its best settings: {'; '.join(f'{row}, {best}' for row, best in chosen.items())}.")
    for m in results.get("tried", ()):
        if "error" in m:
            where = f"{SYSTEMS[m['system']].title} on {STORES[m['store']]}, {m['workload']}"
            lines.append(f"- {where}: the setting {tuned(m['tuning'])} was passed over, as it {m['error']}.")
    # One remark for each system and workload, however often it was repeated, with a failure winning.
    latest = {(m["system"], m["store"], m["workload"]): m for m in sorted(measurements, key=lambda m: "error" in m)}
    for m in latest.values():
        if remark := m.get("error") or m.get("shortfall") or m.get("note"):
            mark = "† " if m.get("shortfall") else ""
            asked = f" of {options['backlog']:,}" if m["workload"] == "backlog" else ""
            where = f"{SYSTEMS[m['system']].title} on {STORES[m['store']]}, {m['workload']}{asked}"
            lines.append(f"- {mark}{where}: {remark}.")
    return "\n".join(lines)
