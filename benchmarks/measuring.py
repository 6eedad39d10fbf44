"""Times whole commands, start-up included, taking turns."""

import json
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

STOPWATCH = Path(__file__).with_name("stopwatch.py")
UNIQUE = "<unique>"  # in an argument, stands for a name that no other run has


def first_json_line(output: subprocess.CompletedProcess) -> dict:
    return json.loads(output.stdout.splitlines()[0])


class Contender(NamedTuple):
    name: str
    command: Sequence[object]
    work: Callable[[subprocess.CompletedProcess], dict] = first_json_line  # its `positives` and `logloss`
    stdin: str = ""
    less: "Contender | None" = None  # a shorter run, whose time is taken off


class Run(NamedTuple):
    wall_s: float
    cpu_s: float
    memory_bytes: float
    disk_bytes: int  # what it left in its working folder
    positives: int | None
    logloss: float | None


def measure(contender: Contender) -> Run:
    """Run once, in an empty folder. Exits with the command's own words if it fails."""
    command = [str(argument).replace(UNIQUE, uuid.uuid4().hex) for argument in contender.command]
    for argument in contender.command:
        if isinstance(argument, Path) and argument.is_file():
            _bring_into_memory(argument)
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile("r") as figures:
        timed = [sys.executable, "-IS", STOPWATCH, figures.name, *command]
        output = subprocess.run(timed, cwd=folder, input=contender.stdin, capture_output=True, text=True)
        if output.returncode:
            sys.exit(f"Failed: {' '.join(command)}\n{output.stderr[-4000:]}")
        wall_s, cpu_s, memory_bytes = map(float, figures.read().split())
        disk_bytes = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    if contender.less:
        short = measure(contender.less)
        return short._replace(
            wall_s=wall_s - short.wall_s, cpu_s=cpu_s - short.cpu_s, memory_bytes=memory_bytes
        )
    work = contender.work(output)
    return Run(wall_s, cpu_s, memory_bytes, disk_bytes, work.get("positives"), work.get("logloss"))


def _bring_into_memory(path: Path) -> None:
    """A virtual machine can lose its page cache to the host while another contender runs."""
    with path.open("rb") as file:
        while file.read(2**22):
            pass


class Referee:
    """Gives contenders turns, so that a slow minute of the machine falls on all alike."""

    def __init__(self, rounds: int, warms_up: bool = True) -> None:
        self._rounds, self._warms_up = rounds, warms_up
        self._warm: set[str] = set()

    def race(self, contenders: Sequence[Contender]) -> list[list[Run]]:
        """Each contender's runs. The first time that a name comes up, it gets an untimed run before them."""
        for contender in contenders:
            if self._warms_up and contender.name not in self._warm:
                self._warm.add(contender.name)
                measure(contender.less or contender)
        rounds = [[measure(contender) for contender in contenders] for _ in range(self._rounds)]
        return [list(runs) for runs in zip(*rounds, strict=True)]
