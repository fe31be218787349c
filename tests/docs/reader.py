"""Follows a page as a reader would.

A Python block whose first line is `# path` is saved there, or added to it with `, continued`. In a
console block each `$` line is run, and must print the lines under it; `...` stands for anything. A
command is expected to fail only if one of those lines begins with `Error:`. A comment after
a command is set off by four spaces.
"""

import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

from tests.support.cluster import clean_environment
from tests.support.processes import Process, run_to_end
from tests.support.waiting import until


def follow(page, folder, programs=None, **variables):
    """Returns how many commands it ran."""
    env = clean_environment() | variables
    env["PATH"] = f"{programs or Path(sys.executable).parent}:{env['PATH']}"
    server, others, commands = None, [], 0
    try:
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
            if language == "python":
                _save(block, folder)
            for session in block.split("$ ")[1:] if language == "console" else ():
                command, *expected = session.splitlines()
                command = command.partition("    # ")[0]
                commands += 1
                log = folder / f"server{commands}.log"
                if command.endswith(" &"):
                    others.append(Process(_words(command[:-2], env), log, cwd=folder, env=env))
                elif command.endswith(" dev"):
                    if server:
                        assert server.stop(signal.SIGINT) == 0
                    server = Process(_words(command, env), log, cwd=folder, env=env)
                    until(lambda: server.said("Ready"))  # noqa: B023
                    _check(server.output, expected)
                else:
                    _run(command, expected, folder, env)
    finally:
        for process in filter(None, [server, *others]):
            process.kill()
    return commands


def _save(block, folder):
    heading = re.match(r"# ([\w/]+\.py)(, continued)?\n", block)
    assert heading, f"an example that names no file is never run:\n{block}"
    path = folder / heading[1]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a" if heading[2] else "w") as file:
        file.write(block)


def _words(command, env):
    """A plain call of a Python program needs no shell, and can then be forked."""
    if not re.search(r"[|&;<>*$`]", re.sub(r"'[^']*'", "", command)):
        name, *arguments = shlex.split(command)
        program = shutil.which(name, path=env["PATH"])
        if program and Path(program).parent == Path(sys.executable).parent:
            if name == "python":
                return [sys.executable, *arguments]
            if name in ("sagas", "celery", "flask", "pytest", "django-admin"):
                return [sys.executable, program, *arguments]
    return ["bash", "-c", command]


def _run(command, expected, folder, env):
    result = run_to_end(_words(command, env), merge_output=True, cwd=folder, env=env)
    should_fail = any(line.startswith("Error:") for line in expected)
    assert (result.returncode != 0) == should_fail, f"{command}\n{result.stdout}"
    _check(result.stdout, expected)


def _check(output, expected):
    for line in expected:
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert re.search(f"^{pattern}$", output, re.M), f"no line {line!r} in:\n{output}"
