import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from runner.records.outputs import SweepFolder
from runner.sweep import children as children_module
from runner.sweep.children import COMPILER, TORCHVISION, Children
from runner.sweep.isolation import Sharing, imports_for
from runner.sweep.slot import Slot, Slots
from runner.sweep.trial_runner import TrialRunner
from tests.support import command, is_running, planted, small, spec_of, stored_results, wait_until


def curves(folder):
    events = folder.read_history()
    return [(e.kind, e.step, e.values["loss"]) for e in events if e.kind in ("train", "val")]


def mac_children(monkeypatch):
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        return Children(reuse_imports=True)


def placed(tmp_path, children, *overrides):
    children.slot = Slot()
    Sharing().place(spec_of(*small(*overrides)), SweepFolder(tmp_path).trial(0), children)
    return children.slot.kind


@pytest.mark.parametrize(
    "overrides",
    [
        ["isolation=process"],
        ["repeats=2"],
        ["target_accuracy=0.5"],
        ["steps=1"],
        ["memory_limit=1GB"],
        ["activations=recompute"],
        ["profile=true"],
        ["verify=true"],
        ["processes=2"],
        planted("hangs"),
        ["+hooks.mine._target_=mine.Hook"],
        ["+transform._target_=mine.flip"],
        ["optimizer._target_=mine.Optimizer"],
    ],
    ids=" ".join,
)
def test_what_cannot_be_promised_gets_a_fresh_process(tmp_path, monkeypatch, overrides):
    children = mac_children(monkeypatch)
    assert placed(tmp_path, children)
    assert placed(tmp_path, children, *overrides) is None


def test_trials_share_only_with_those_that_set_torch_up_alike(tmp_path, monkeypatch):
    children = mac_children(monkeypatch)
    usual = placed(tmp_path, children)
    for override in ("model=lenet", "batch=8", "precision=bf16", "optimizer=sgd"):
        assert placed(tmp_path, children, override) == usual
    for override in ("device=cuda", "engine=plain", "threads=3", "speedups.cudnn_benchmark=false"):
        assert placed(tmp_path, children, override) not in (usual, None)
    SweepFolder(tmp_path).protocol_file.touch()
    assert placed(tmp_path, children) is None


def test_where_a_fork_is_possible_each_trial_on_the_cpu_measures_its_own_peak(tmp_path, monkeypatch):
    monkeypatch.setattr(children_module, "_can_fork", lambda: True)
    children = Children(reuse_imports=True)
    assert placed(tmp_path, children, "device=cpu") is None
    assert placed(tmp_path, children, "device=cuda")


def test_only_what_the_trials_need_is_imported_for_them():
    def imports(*overrides):
        return {COMPILER, TORCHVISION} & set(imports_for([spec_of(*overrides)]))

    assert imports("model=resnet18") == imports(*planted("hangs")) == {COMPILER, TORCHVISION}
    assert imports("model=mlp") == {COMPILER}
    assert imports("model=mlp", "mode=inference") == set()
    assert not any("planted" in name for name in imports_for([spec_of(*planted("hangs"))]))


def test_a_trial_goes_back_to_the_gpu_on_which_its_process_is_warm():
    slots = Slots(["0", "1"])
    with slots.take("cuda", 1, ["1"]) as first, slots.take("cuda", 1, ["1"]) as second:
        assert (first.gpus, second.gpus) == (["1"], ["0"])


class Sweep:
    """Runs trials one by one, and notes the process that each left warm."""

    def __init__(self, path, children, *common):
        self.folder, self.children, self.common = SweepFolder(path), children, common
        self.runner, self.count = TrialRunner(self.folder, children), 0

    def run(self, *overrides):
        self.count += 1
        return self.runner.run(self.count - 1, spec_of(*small(*self.common, *overrides)))

    @property
    def last(self):
        return self.folder.trial(self.count - 1)

    @property
    def warm_process(self):
        return psutil.Process(self.children._warm.pid)


@pytest.fixture
def sharing_children(children, monkeypatch):
    """They share on the CPU too, as on a Mac. A fresh process is still a quick fork where there is one."""

    class Unforked:
        forks = False

        def __getattr__(self, name):
            return getattr(children, name)

    place = Sharing.place
    monkeypatch.setattr(Sharing, "place", lambda self, spec, folder, _: place(self, spec, folder, Unforked()))
    yield children
    children.cool()


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.cuda),
        pytest.param("mps", marks=[pytest.mark.mps, pytest.mark.slow]),
    ],
)
def test_a_warm_process_gives_the_figures_of_a_fresh_one_in_any_order(tmp_path, sharing_children, device):
    # Dropout, augmentation and mixup draw from every generator that a trial has.
    noisy = ("model.dropout=0.2", "augment=crop_flip", "mixup=0.2", "model.hidden=[512]")
    settings = [("seed=1",), ("seed=2", "lr=0.01"), ("seed=1", "batch=16", "optimizer=sgd")]
    common = (f"device={device}", *noisy)
    alone, expected = Sweep(tmp_path / "alone", sharing_children, *common, "isolation=process"), []
    for overrides in settings:
        result = alone.run(*overrides)
        assert (result.status, result.warm_start) == ("ok", False), result.reason
        expected.append((result, curves(alone.last)))
    assert len({repr(losses) for _, losses in expected}) == len(settings)

    sweep, starts = Sweep(tmp_path / "shared", sharing_children, *common), []
    for index in (2, 1, 0, 2, 1):
        result, (fresh, losses) = sweep.run(*settings[index]), expected[index]
        starts.append(result.warm_start)
        assert curves(sweep.last) == losses
        assert (result.scores, result.applied) == (fresh.scores, fresh.applied)
        assert result.metrics.flops_per_sample == fresh.metrics.flops_per_sample
        assert result.provenance.data == fresh.provenance.data
        if device != "cpu":
            assert result.metrics.peak_memory_bytes == pytest.approx(fresh.metrics.peak_memory_bytes, 0.02)
        elif result.warm_start:  # Two fresh processes differ by more than 2% on a model this small.
            twin = sweep.folder.trial(0 if index == 2 else 1).read_result()
            assert result.metrics.peak_memory_bytes == twin.metrics.peak_memory_bytes
            assert result.memory_method.endswith("in the first trial of the same shape")
    assert starts == [False, device != "cpu", True, True, True]


def test_a_failure_or_a_crash_costs_one_trial_and_its_process(tmp_path, sharing_children):
    sweep = Sweep(tmp_path, sharing_children, "optimizer=sgd", "timeout=600")
    sweep.run()
    first = sweep.warm_process
    diverged = sweep.run("lr=1e9")
    assert (diverged.status, diverged.warm_start, is_running(first)) == ("diverged", True, False)
    assert not sweep.run().warm_start

    idle = sweep.warm_process
    idle.kill()
    wait_until(lambda: not sharing_children._warm.is_idle)
    after = sweep.run()
    assert (after.status, after.warm_start) == ("ok", False)

    busy = sweep.warm_process
    busy.suspend()  # So the kill finds the next trial unfinished, however short that is.
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(sweep.run)
        wait_until(lambda: sharing_children._warm is None)
        busy.kill()
    assert running.result().status == "killed"
    assert [(r.status, r.warm_start) for r in (sweep.run(), sweep.run())] == [("ok", False), ("ok", True)]
    assert sweep.last.log_file.read_text().count("Training mlp") == 1


def test_a_warm_process_sees_a_file_that_has_changed(tmp_path, sharing_children):
    text = tmp_path / "text.txt"
    tiny = ("model=gpt", "model.layers=1", "dataset=text", f"dataset.path={text}", "dataset.context=8")
    sweep, results = Sweep(tmp_path / "sweep", sharing_children, *tiny, "steps=2"), []
    for content in ("abc", "abc", "abcde"):
        text.write_text(content * 500)
        results.append(sweep.run())
    assert [(r.warm_start, r.applied.classes) for r in results] == [(False, 3), (True, 3), (True, 5)]


@pytest.mark.slow
@pytest.mark.mac
def test_a_mac_imports_torch_once_for_a_sweep(tmp_path, monkeypatch):
    with closing(mac_children(monkeypatch)) as children:
        sweep = Sweep(tmp_path, children)
        children.expect(children_module.environment_for(spec_of(*small())))
        assert (
            json.loads(children.ask("find_missing_devices", ["cpu"], {}, 600, children_module.NO_TRACE)) == {}
        )
        process = sweep.warm_process
        assert [sweep.run(f"seed={seed}").warm_start for seed in range(3)] == [False, True, True]
        assert (sweep.warm_process, process.ppid()) == (process, os.getpid())
    assert not is_running(process)


@pytest.mark.slow
@pytest.mark.parametrize(
    "gpu", [pytest.param("mps", marks=pytest.mark.mps), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_the_command_shares_a_process_and_says_what_that_leaves_out(tmp_path, gpu):
    done = command(tmp_path, *small(f"device={gpu}", "seed=0,1,2", "epochs=3"))
    assert [result["warm_start"] for result in stored_results(tmp_path)] == [False, True, True]
    assert "They shared a process" in done.stdout
