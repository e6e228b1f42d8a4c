"""python -m benchmarks [SECTION ...]: dpar beside its peers on the CPU."""

import argparse
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path

from benchmarks import cost_model, plot
from benchmarks.running import Row, mpiexec, run_section, table
from tests.support.hosts import HostsUnavailableError, make_hosts

_SECTIONS = ("allreduce", "steps", "trainer", "footprint", "network")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(_SECTIONS)} (default: all)")
    parser.add_argument("--ranks", type=int, default=2, help="on one host (default: 2)")
    parser.add_argument("--rounds", type=int, default=11, help="turns for each contender")
    parser.add_argument("--rate", default="1gbit", help="of the link between the two hosts")
    parser.add_argument("--ranks-per-host", type=int, default=1, help="on the two hosts")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(_SECTIONS):
        parser.error(f"unknown section {unknown.pop()}; choose from {', '.join(_SECTIONS)}")
    if (launcher := mpiexec(arguments.ranks)) is None:
        parser.error("there is no mpiexec; install the mpich extra")

    results: dict[str, list[Row]] = {}
    for section in arguments.sections or _SECTIONS:
        if section == "network":
            found = _network(arguments, launcher)
        else:
            found = {section: run_section(launcher, section, arguments.rounds)}
        for title, rows in found.items():
            print(table(title, rows), flush=True)
        results |= found

    arguments.output.mkdir(parents=True, exist_ok=True)
    setting = {
        "processor": platform.processor() or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        **{package: version(package) for package in ("torch", "numpy", "mpi4py")},
        **{key: str(value) for key, value in vars(arguments).items()},
    }
    text = json.dumps({"setting": setting, **results}, indent=1)
    (arguments.output / "results.json").write_text(text + "\n")
    plot.draw(results, arguments.output / "results.png")
    print(f"\nWrote results.json and results.png to {arguments.output}")


def _network(arguments: argparse.Namespace, one_host: list[str]) -> dict[str, list[Row]]:
    rounds, nbytes = max(3, arguments.rounds // 4), 16 << 20
    try:
        with make_hosts(rate=arguments.rate) as hosts:
            launcher = hosts.mpiexec(arguments.ranks_per_host)
            link = run_section(launcher, "allreduce", rounds, ["1024", str(nbytes)])
            steps = run_section(launcher, "network", rounds)
    except HostsUnavailableError as error:
        print(f"\nnetwork: skipped, {error}")
        return {}
    local = run_section(one_host, "footprint", rounds, ["5M parameters"])[0]
    local_ms_per_byte = local["exchange_ms"] / (local["gradient_mib"] * 2**20)
    return {
        "link": link,
        "network": steps,
        "cost model": cost_model.check(steps, cost_model.fit_link(link), local_ms_per_byte),
        "PROJECTION, not measured: scaling efficiency": cost_model.projection(),
    }


if __name__ == "__main__":
    main()
