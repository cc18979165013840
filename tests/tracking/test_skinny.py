"""mlflow-skinny is MLflow with fewer dependencies, so these tests hide the others from a new Python."""

import subprocess
import sys

import pytest

from tests.support import ROOT, mlflow_runs

# What mlflow requires, and neither mlflow-skinny nor runner does.
NOT_FOR_SQL = "aiohttp docker flask flask_cors graphene gunicorn huey pandas pyarrow skops"
FOR_SQL = "alembic sqlalchemy"
PROGRAM = """
import sys
root, hidden, *commands = sys.argv[1:]
sys.path.insert(0, root)
sys.modules.update(dict.fromkeys(hidden.split()))
from runner.cli.main import main
print("statuses:", *[main(command.split()) for command in commands])
"""


def run_without(hidden, *commands):
    """Run the commands in turn, and return their exit statuses and all that they printed."""
    command = [sys.executable, "-c", PROGRAM, ROOT, hidden, *commands]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    return [int(word) for word in done.stdout.rpartition("statuses:")[2].split()], done.stdout + done.stderr


@pytest.mark.slow
def test_with_sqlalchemy_everything_but_the_ui_works(run, store_sweep, tmp_path):
    store_sweep()
    statuses, printed = run_without(NOT_FOR_SQL, "sync", "ui --no-browser")
    assert (statuses, "Install it: pip install mlflow" in printed) == ([0, 2], True)
    assert [each.data.metrics["samples_per_second"] for each in mlflow_runs(tmp_path)[1]] == [80, 160]
