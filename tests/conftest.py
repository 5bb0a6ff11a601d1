import os
from dataclasses import dataclass
from inspect import signature
from pathlib import Path

import pytest
from hypothesis import settings

from cisi_helpers.cli.main import COMMANDS, main

os.environ["CISI_OFFLINE"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """Find a real file by its path under CISI_DATA or in the cache, or skip the test."""
    from cisi_helpers.datasets.real.downloads import cache_folder

    def find(relative):
        for folder in filter(None, (os.environ.get("CISI_DATA"), cache_folder())):
            path = Path(folder).resolve() / relative
            if path.is_file() or any(path.glob("*")):  # a failed download leaves an empty folder
                return path
        return pytest.skip(f"{relative} is not under CISI_DATA and has not been downloaded")

    return find


@dataclass
class Outcome:
    status: int
    output: str


@pytest.fixture
def cisi(capsys):
    """Run the command in this process. An error other than a user's mistake fails the test.

    A report takes a second, so there is none unless the test asks. It must then be complete.
    """

    def run(*arguments, report=False):
        command = COMMANDS.get(arguments[0]) if arguments else None
        if command and not report and "report" in signature(command).parameters:
            arguments = (*arguments, "--no-report")
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert "but its report" not in output
        return Outcome(stop.value.code or 0, output)

    return run


@pytest.hookimpl(wrapper=True)
def pytest_sessionfinish(session):
    """Where all data and peers are meant to be present, a skip fails the run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CISI_FORBID_SKIPS") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    return (yield)
