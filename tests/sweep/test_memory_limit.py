"""`memory_limit`, and the guard against a runaway trial."""

import gc
import os
import re
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner import devices
from runner.data import builtin
from runner.errors import RequestError
from runner.records.outputs import TrialFolder, write_record
from runner.records.result import Applied, Result
from runner.spec.advice import less_memory
from runner.spec.memory import parse_size
from runner.sweep import memory_guard
from runner.sweep.memory_guard import MemoryGuard, group_quota
from runner.trial.metrics_log import MetricsLog
from tests.support import ROOT, command, planted, small, spec_of, stored_results, sweep_folder
from tests.support.planted_models import MB
from tests.support.stacks import ON_DISK

GB = 1000 * MB
GROWS = ("model=lenet", "model._target_=tests.support.stacks.grows")
DEEP = (
    "model=lenet",
    "model._target_=tests.support.stacks.deep",
    "dataset.val_limit=8",
    "batch=128",
    "steps=2",
)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("8GB", 8 * GB),
        ("512MiB", 2**29),
        ("'1.5 gb'", 1500 * MB),
        ("2g", 2 * GB),
        (".5Gi", 2**29),
        ("null", None),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert spec_of(f"memory_limit={typed}").memory_limit_bytes == size


@given(st.integers(0, 10**6), st.sampled_from(["kB", "MB", "GB", "TB"]), st.sampled_from(["", " "]))
def test_thousandths_are_exact(thousandths, unit, space):
    text = f"{thousandths // 1000}.{thousandths % 1000:03}{space}{unit}"
    assert parse_size(text) == thousandths * {"kB": 1, "MB": 10**3, "GB": 10**6, "TB": 10**9}[unit]


@pytest.mark.parametrize("typed", ["8", "0.5", "-1GB", "lots", "8XB", "true", "''", "[8GB]", "0GB", "2kB"])
def test_a_wrong_size_names_the_fix(typed):
    with pytest.raises(
        RequestError, match=r"memory_limit should be (a size with a unit, such as 8GB|at least)"
    ):
        spec_of(f"memory_limit={typed}")


def test_advice_names_what_is_not_yet_tried():
    assert "batch=32 accumulation=2, activations=recompute, activations=disk" in less_memory(spec_of())
    assert less_memory(spec_of("batch=1", "activations=recompute")).startswith("Try activations=both")
    assert "activations" not in less_memory(spec_of("batch=1", "activations=disk"))


@pytest.fixture
def uncapped(device):
    """A GPU's cap belongs to the process, and counts what earlier tests left in its cache."""
    held = 0
    if device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved()
    elif device == "mps":
        held = torch.mps.driver_allocated_memory() if torch.backends.mps.get_core_count() else 0
    yield held
    devices.select(spec_of(f"device={device}"))


def test_a_brief_peak_above_the_limit_is_oom_and_below_it_is_not(train, device, uncapped):
    common = (*planted("spikes"), f"device={device}", "speedups.cuda_graph=false", "steps=2")
    tight, roomy = (f"memory_limit={(uncapped + size) // MB}MB" for size in (150 * MB, 600 * MB))
    over = train(*common, tight).result
    assert over.status == "oom"
    assert tight in over.reason
    assert "activations=recompute" in over.reason
    under = train(*common, roomy)
    assert under.result.status == "ok", under.result.reason
    assert 150 * MB < under.metrics.peak_memory_bytes < 600 * MB


def test_a_brief_peak_while_loading_always_counts_and_is_named(train, monkeypatch):
    def digits(real=builtin.digits):
        bytearray(b"x") * (200 * MB)
        return real()

    monkeypatch.setattr(builtin, "digits", digits)
    over, under = (train("steps=2", f"memory_limit={size}MB").result for size in (150, 400))
    assert (over.status, under.status) == ("oom", "ok")
    assert "while it loaded the data" in over.reason
    assert "batch" not in over.reason


class Machine:
    """16 GB, and a trial that grows while the guard waits."""

    def __init__(self, monkeypatch, free=12 * GB, growth=0, others=0, workers=0, swaps_below=0):
        self.now, self.waits = 0.0, []
        self._free, self._swaps_below = free, swaps_below
        self._growth, self._others, self._workers = growth, others, workers
        worker = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=workers * self.now))
        process = SimpleNamespace(memory_info=lambda: self, children=lambda recursive: [worker])
        fake = SimpleNamespace(Error=psutil.Error, Process=lambda pid=None: process)
        fake.virtual_memory = fake.swap_memory = lambda: self
        monkeypatch.setattr(memory_guard, "psutil", fake)
        monkeypatch.setattr(memory_guard, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(memory_guard, "group_quota", lambda: None)

    total = 16 * GB
    rss = property(lambda self: 300 * MB + self._growth * self.now)
    unused = property(lambda self: self._free - (self._growth + self._others + self._workers) * self.now)
    available = property(lambda self: max(self.unused, self._swaps_below))
    used = property(lambda self: self.available - self.unused if self._swaps_below else 0)

    def wait(self, seconds):
        self.now += seconds
        self.waits.append(seconds)

    def guard(self, tmp_path, *overrides, rss_limit=None, seconds=20):
        folder = TrialFolder(tmp_path)
        write_record(
            folder.draft_file, Result(status="killed", config={}, applied=Applied(rss_limit_bytes=rss_limit))
        )
        guard = MemoryGuard(spec_of(*overrides), 0, folder)
        while self.now < seconds and not guard.breach:
            assert guard.watch(self.wait, 1.0) is None
        return guard.breach


@pytest.mark.parametrize("growth", [GB, 8 * GB])
def test_the_limit_is_noticed_promptly(monkeypatch, tmp_path, growth):
    machine = Machine(monkeypatch, growth=growth)
    assert "passed memory_limit=2GB" in machine.guard(tmp_path, "memory_limit=2GB", rss_limit=2300 * MB)
    assert 0 < machine.rss - 2300 * MB <= 0.026 * growth


@pytest.mark.parametrize("is_training", [False, True])
def test_a_smaller_batch_is_advised_only_once_training_has_begun(monkeypatch, tmp_path, is_training):
    metrics_log = MetricsLog(TrialFolder(tmp_path).metrics_file)
    if is_training:
        metrics_log.add("start", 0, {})
    metrics_log.flush()
    breach = Machine(monkeypatch, growth=GB).guard(tmp_path, "memory_limit=2GB", rss_limit=2300 * MB)
    assert ("Try batch=" in breach, "while it loaded" in breach) == (is_training, not is_training)


def test_a_resumed_trial_has_room_to_load_its_state(monkeypatch, tmp_path):
    with TrialFolder(tmp_path).resume_file.open("wb") as sparse:
        sparse.truncate(100 * MB)
    machine = Machine(monkeypatch, growth=GB)
    assert "passed memory_limit" in machine.guard(tmp_path, "memory_limit=2GB", rss_limit=2300 * MB)
    assert 2500 * MB < machine.rss < 2530 * MB


def test_a_gpus_limit_is_not_held_against_main_memory(monkeypatch, tmp_path):
    assert Machine(monkeypatch, growth=GB).guard(tmp_path, "memory_limit=2GB", seconds=5) is None


@pytest.mark.parametrize("limit", [None, 100 * GB])
@pytest.mark.parametrize("runaway", [{"growth": GB}, {"growth": 8 * GB}, {"workers": 2 * GB}])
def test_a_runaway_is_stopped_while_memory_is_left(monkeypatch, tmp_path, runaway, limit):
    machine = Machine(monkeypatch, **runaway)
    breach = machine.guard(tmp_path, f"memory_limit={'100GB' if limit else 'null'}", rss_limit=limit)
    assert re.search(r"stopped at 11.\d GB, when the machine was down to .* free. Try batch=", breach)
    assert 500 * MB < machine.available < 800 * MB


def test_a_machine_that_swaps_instead_of_running_out(monkeypatch, tmp_path):
    machine = Machine(monkeypatch, growth=GB, swaps_below=3 * GB)
    assert "had swapped" in machine.guard(tmp_path)
    assert machine.used < 1.3 * GB


@pytest.mark.parametrize("state", [{"others": 590 * MB}, {"free": 400 * MB}])
def test_a_small_trial_is_not_blamed_for_a_full_machine(monkeypatch, tmp_path, state):
    assert Machine(monkeypatch, **state).guard(tmp_path) is None


def test_with_room_to_spare_the_guard_looks_once_a_second(monkeypatch, tmp_path):
    machine = Machine(monkeypatch)
    machine.guard(tmp_path, seconds=5)
    assert machine.waits == [1.0] * 5


def test_a_child_that_is_gone_gives_its_code(tmp_path):
    assert (
        MemoryGuard(spec_of("memory_limit=1GB"), 2**22 + 1, TrialFolder(tmp_path)).watch(lambda _: 3, 1) == 3
    )


@pytest.mark.parametrize(
    ("group", "files", "quota"),
    [
        ("0::/job/step", {"job/memory.max": "2000000", "job/step/memory.max": "max"}, 2 * MB),
        ("4:memory:/hidden/name\n1:cpu:/", {"memory/memory.limit_in_bytes": "3000000"}, 3 * MB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
    ],
)
def test_a_containers_quota_is_found(tmp_path, group, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": group}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert group_quota(tmp_path) == quota
    assert group_quota(tmp_path / "macos") is None


def most_held(folder):
    log = (sweep_folder(folder) / "0" / "trial.log").read_text()
    return int(re.findall(r"^holding (\d+) MB", log, re.MULTILINE)[-1]) * MB


@pytest.mark.slow
def test_the_real_command_stops_a_trial_at_its_limit(tmp_path, device):
    command(tmp_path, *small(*GROWS, f"device={device}", "memory_limit=500MB"))
    (result,) = stored_results(tmp_path)
    assert result["status"] == "oom"
    assert "passed memory_limit=500MB" in result["reason"]
    assert 250 * MB <= most_held(tmp_path) <= 700 * MB


@pytest.mark.slow
def test_what_does_not_fit_trains_once_its_activations_are_managed(tmp_path, device):
    sweep = ("activations=keep,recompute,disk", "memory_limit=450MB", f"offload.dir={ON_DISK}")
    done = command(tmp_path, *small(*DEEP, f"device={device}", *sweep))
    assert [result["status"] for result in stored_results(tmp_path)] == ["oom", "ok", "ok"], done.stdout
    assert done.returncode == 0


@pytest.mark.slow
def test_a_trial_that_fitted_still_fits_when_it_is_resumed(tmp_path):
    # 290 MB of weights and optimizer state, and 100 MB of gradients.
    settings = small("model.hidden=[8000]", "steps=6", "memory_limit=560MB", "offload.release_memory=true")
    command(tmp_path, *settings, "+hooks.stop._target_=tests.support.stacks.Stops")
    assert stored_results(tmp_path)[0]["status"] == "interrupted"
    command(tmp_path, "resume")
    (result,) = stored_results(tmp_path)
    assert (result["status"], result["resumed_at_steps"]) == ("ok", [2]), result["reason"]


# The parent is shown a machine with 1.5 GB free, less what the trial takes.
SMALL_MACHINE = """
import contextlib
import psutil

real = psutil.virtual_memory


def virtual_memory():
    taken = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            taken = max(taken, child.memory_info().rss)
    return real()._replace(total=4 * 10**9, available=15 * 10**8 - taken)


psutil.virtual_memory = virtual_memory
"""


@pytest.mark.slow
def test_the_real_command_stops_a_runaway_without_a_limit(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SMALL_MACHINE)
    paths = os.pathsep.join([str(tmp_path), str(ROOT)])
    command(tmp_path, *small(*GROWS), env={"PYTHONPATH": paths})
    (result,) = stored_results(tmp_path)
    assert result["status"] == "oom"
    assert "when the machine was down to" in result["reason"]
    assert most_held(tmp_path) < 1500 * MB
