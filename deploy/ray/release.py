"""Runs `zq release` on a Ray cluster.

    python release.py [--address ADDRESS] [--zq PROGRAM] -- MODEL -o DIR --shards 8 [more flags of zq release]

Every node needs the same zq, and must see the current folder, the model and DIR's parent at the same paths. zq keeps
the state in DIR.zq-work, so Ray has only to run each unit until one run of it ends.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import ray

FAILED_GATE = 3
RETRIES = 5


class KilledError(Exception):
    """A unit was ended by a signal, which another run may not meet."""


def run_unit(command: list[str], folder: Path) -> None:
    done = subprocess.run([*command, "--quiet"], cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode < 0:
        raise KilledError(command)
    if done.returncode not in (0, FAILED_GATE):  # the last run reports a gate
        raise RuntimeError(f"{command} failed: {done.stderr.strip()}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--address", help="the cluster (default: RAY_ADDRESS, or a local one)")
    parser.add_argument("--zq", default="zq", help="the program, as the nodes find it")
    parser.add_argument("--cpus", type=int, default=1, help="processors for each unit")
    parser.add_argument("release", nargs="+", help="the arguments of zq release")
    arguments = parser.parse_args()
    release = [arguments.zq, "release", *arguments.release]

    prepared = subprocess.run([*release, "--prepare", "--json"], stdout=subprocess.PIPE, check=False)
    if prepared.returncode != 0:
        return prepared.returncode
    work = json.loads(prepared.stdout)["work"]
    ray.init(address=arguments.address)
    unit = ray.remote(num_cpus=arguments.cpus, max_retries=RETRIES, retry_exceptions=[KilledError])(run_unit)
    types = [[*release, f"--only={name}"] for name in work["types"]]
    # The first type goes alone, and leaves the base's pass and the gradients for the others.
    for commands in [[arguments.zq, *shard] for shard in work["shards"]], types[:1], types[1:]:
        ray.get([unit.remote([*command, f"--threads={arguments.cpus}"], Path.cwd()) for command in commands])
    return subprocess.run(release, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
