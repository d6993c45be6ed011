"""Running the command on several ranks of Open MPI, all on this machine.

As a program it is one rank that gets a signal: python -m support.ranks SIGNAL LAYERS OUTPUT ARGUMENTS...
"""

import os
import signal
import sys
from pathlib import Path

from support.command import BITMILL, Result, execute
from support.places import ROOT
from support.stepping import finish, held_when
from support.tuning import recorded_layers

HAS_MPI = (BITMILL.parent / "libbitmill-mpi.so").exists()
LAUNCHER = (
    "mpirun --oversubscribe --bind-to none --allow-run-as-root --mca plm isolated --mca oob_tcp_if_include lo"
    " --mca pml ob1 --mca btl self,vader --mca btl_vader_single_copy_mechanism none --mca mpi_yield_when_idle 1"
)

Rank = list[object]


def mpirun(*ranks: Rank, status: int | None = 0, env: dict[str, str] | None = None) -> Result:
    """Each rank is a command line, which gets --part auto."""
    words = [word for rank in ranks for word in (":", "-n", 1, *rank, "--part", "auto")]
    env = env or dict(os.environ)
    folders = os.pathsep.join(filter(None, [env.get("LD_LIBRARY_PATH"), str(BITMILL.parent)]))
    env |= {"LD_LIBRARY_PATH": folders, "PYTHONPATH": str(ROOT / "tests")}
    return execute(*LAUNCHER.split(), *words[1:], status=status, env=env)


def signalled(number: signal.Signals, layers: int, output: Path, *arguments: object) -> Rank:
    """A rank that gets the signal at its first write once the journal has so many layers."""
    return [sys.executable, "-m", "support.ranks", number.name, layers, output, *arguments]


if __name__ == "__main__":
    name, count, folder, *rest = sys.argv[1:]
    with held_when(lambda: recorded_layers(Path(folder)) >= int(count), *rest) as run:
        os.kill(run.pid, signal.Signals[name])
        sys.exit(finish(run))
