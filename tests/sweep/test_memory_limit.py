"""`memory_limit`, and the guard against a runaway trial."""

import gc
import re
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner import devices
from runner.common import machine
from runner.data import builtin
from runner.errors import RequestError
from runner.records.files import write_record
from runner.records.metrics_log import MetricsLog
from runner.records.outputs import TrialFolder
from runner.records.result import Applied, Result
from runner.spec.advice import less_memory
from runner.spec.memory import parse_size
from runner.sweep import memory_guard
from runner.sweep.memory_guard import MemoryGuard
from tests.support import command, planted, small, spec_of, stored_results, sweep_folder
from tests.support.peak import at_its_peak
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
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved()
    elif device == "mps":
        torch.mps.empty_cache()
        held = torch.mps.driver_allocated_memory()
    yield held
    devices.select(spec_of(f"device={device}"))


@pytest.mark.mac
def test_a_brief_peak_above_the_limit_is_oom_and_below_it_is_not(train, device, uncapped):
    common = (*planted("spikes"), f"device={device}", "speedups.cuda_graph=false", "steps=2")
    tight, roomy = (f"memory_limit={(uncapped + size) // MB}MB" for size in (150 * MB, 600 * MB))
    with at_its_peak(device):
        over = train(*common, tight).result
    assert over.status == "oom"
    assert tight in over.reason
    assert "activations=recompute" in over.reason
    with at_its_peak(device):
        under = train(*common, roomy)
    assert under.result.status == "ok", under.result.reason
    if device != "mps" or torch.__version__ >= "2.13":  # Before that, MPS keeps no peak.
        assert 150 * MB < under.metrics.peak_memory_bytes < 600 * MB


@pytest.mark.mac
def test_a_brief_peak_while_loading_always_counts_and_is_named(train, monkeypatch):
    def digits(real=builtin.digits):
        bytearray(b"x") * (200 * MB)
        return real()

    monkeypatch.setattr(builtin, "digits", digits)
    with at_its_peak():
        over = train("steps=2", "memory_limit=150MB").result
    with at_its_peak():
        under = train("steps=2", "memory_limit=400MB").result
    assert (over.status, under.status) == ("oom", "ok")
    assert "while it loaded the data" in over.reason
    assert "batch" not in over.reason


class Machine:
    """16 GB, and a trial that grows while the guard waits. Rates are in bytes per second."""

    def __init__(self, monkeypatch, free=12 * GB, growth=0, others=0, workers=0, metal=0, swaps_below=0):
        self.now, self.waits = 0.0, []
        self._free, self._swaps_below = free, swaps_below
        self._growth, self._rate = growth, growth + others + workers + metal

        def footprint(pid):
            return machine.Footprint(200 * MB + metal * self.now, 0) if metal and pid == 0 else None

        def process(pid):
            return SimpleNamespace(
                memory_info=lambda: SimpleNamespace(rss=workers * self.now if pid else self.rss),
                children=lambda recursive: [SimpleNamespace(pid=1)],
            )

        self.psutil = SimpleNamespace(Process=process, virtual_memory=lambda: self, swap_memory=lambda: self)
        monkeypatch.setattr(machine, "psutil", self.psutil)
        monkeypatch.setattr(machine, "footprint", footprint)
        monkeypatch.setattr(machine, "installed_memory", lambda: 16 * GB)
        monkeypatch.setattr(machine, "_cgroup_memory", list)
        monkeypatch.setattr(machine, "_slurm_memory", lambda: None)
        monkeypatch.setattr(memory_guard, "time", SimpleNamespace(monotonic=lambda: self.now))

    rss = property(lambda self: 300 * MB + self._growth * self.now)
    unused = property(lambda self: self._free - self._rate * self.now)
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
@pytest.mark.parametrize("runaway", [{"growth": GB}, {"growth": 8 * GB}, {"workers": 2 * GB}, {"metal": GB}])
def test_a_runaway_is_stopped_while_memory_is_left(monkeypatch, tmp_path, runaway, limit):
    machine = Machine(monkeypatch, **runaway)
    breach = machine.guard(tmp_path, f"memory_limit={'100GB' if limit else 'null'}", rss_limit=limit)
    assert re.search(r"stopped at 11.\d GB, when the machine was down to .* free. Try batch=", breach)
    assert 500 * MB < machine.available < 800 * MB


@pytest.mark.parametrize("runaway", ["growth", "metal"])
def test_a_machine_that_swaps_instead_of_running_out(monkeypatch, tmp_path, runaway):
    machine = Machine(monkeypatch, swaps_below=3 * GB, **{runaway: GB})
    assert "had swapped" in machine.guard(tmp_path)
    assert machine.used < 1.3 * GB


def test_workers_count_against_a_jobs_quota(monkeypatch, tmp_path):
    host = Machine(monkeypatch, workers=GB)
    monkeypatch.setattr(machine, "_cgroup_memory", lambda: [(4 * GB, 500 * MB + GB * host.now)])
    assert "the job's quota was down to" in host.guard(tmp_path)
    assert 3 <= host.now < 3.5


@pytest.mark.parametrize("query", ["virtual_memory", "swap_memory"])
def test_the_limit_holds_where_the_machine_cannot_be_read(monkeypatch, tmp_path, query):
    def fail():
        raise RuntimeError("host_statistics64(HOST_VM_INFO64) syscall failed")

    host = Machine(monkeypatch, growth=GB)
    setattr(host.psutil, query, fail)
    assert "passed memory_limit=2GB" in host.guard(tmp_path, "memory_limit=2GB", rss_limit=2300 * MB)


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


def most_held(folder):
    log = (sweep_folder(folder) / "0" / "trial.log").read_text()
    return int(re.findall(r"^holding (\d+) MB", log, re.MULTILINE)[-1]) * MB


@pytest.mark.slow
@pytest.mark.mac
def test_the_real_command_stops_a_trial_at_its_limit(tmp_path, device):
    command(tmp_path, *small(*GROWS, f"device={device}", "memory_limit=500MB"))
    (result,) = stored_results(tmp_path)
    assert result["status"] == "oom"
    assert "passed memory_limit=500MB" in result["reason"]
    assert 250 * MB <= most_held(tmp_path) <= 700 * MB


@pytest.mark.slow
def test_what_does_not_fit_trains_once_its_activations_are_on_disk(tmp_path, device):
    """tests/tune/test_tune.py shows the same for `activations=recompute`."""
    sweep = ("activations=keep,disk", "memory_limit=450MB", f"offload.dir={ON_DISK}")
    done = command(tmp_path, *small(*DEEP, f"device={device}", *sweep))
    assert [result["status"] for result in stored_results(tmp_path)] == ["oom", "ok"], done.stdout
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


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("mps", marks=pytest.mark.mps)])
def test_the_real_command_stops_a_runaway_at_its_jobs_quota(tmp_path, device):
    """On a Mac, the memory that runs away is Metal's, which RSS does not show."""
    quota = {"SLURM_MEM_PER_NODE": "2000", "MPS_SIM_MACOS": "15"}
    command(tmp_path, *small(*GROWS, f"device={device}"), env=quota)
    (result,) = stored_results(tmp_path)
    assert result["status"] == "oom"
    assert "the job's quota was down to" in result["reason"]
    assert most_held(tmp_path) < 1500 * MB
