import threading
from types import SimpleNamespace

from runner.records.outputs import SweepFolder
from runner.sweep.watcher import Watcher


def started_trial(folder, number):
    folder.trial(number).path.mkdir()
    folder.trial(number).metrics_file.touch()


def test_settling_returns_once_the_observer_has_done_its_work(tmp_path):
    folder, seen = SweepFolder(tmp_path), []
    observer = SimpleNamespace(
        started=lambda trial: threading.Event().wait(0.02) or seen.append(trial.number)
    )
    with Watcher(folder, observer, every_seconds=600, patience_seconds=600) as watcher:
        for number in range(3):
            started_trial(folder, number)
            watcher.settle()
            assert seen == list(range(number + 1))


def test_an_observer_that_hangs_holds_up_no_trial_for_good(tmp_path):
    folder, released, seen = SweepFolder(tmp_path), threading.Event(), []
    observer = SimpleNamespace(started=lambda trial: released.wait() and seen.append(trial.number))
    with Watcher(folder, observer, every_seconds=600, patience_seconds=0.01) as watcher:
        started_trial(folder, 0)
        watcher.settle()
        assert not seen
        released.set()
    assert seen == [0]
