"""What the CUDA device makes of a GPU's answers. They are stood in for, so that these run without a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

from runner import devices
from runner.devices.cuda import Cuda
from runner.errors import TrialWarning, UnsupportedError
from tests.support import spec_of

GB = 10**9
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def gpu(monkeypatch):
    """A healthy GPU of 16 GB. Call this to replace functions of torch.cuda."""

    def patch(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace())
    monkeypatch.setattr(torch.backends, "cudnn", SimpleNamespace(benchmark=False))
    patch(
        device_count=lambda: 1,
        get_arch_list=lambda: CUDA_13,
        get_device_name=lambda *_: "Tesla",
        get_device_capability=lambda *_: (9, 0),
        get_device_properties=lambda: SimpleNamespace(total_memory=16 * GB, uuid="0"),
        mem_get_info=lambda: (12 * GB, 16 * GB),
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), lambda: GB),
        **dict.fromkeys(
            ("set_device", "set_per_process_memory_fraction", "reset_peak_memory_stats"), lambda *_: None
        ),
    )
    return patch


@pytest.mark.parametrize(
    ("built_for", "capability", "advice"),
    [
        (CUDA_13, (7, 0), "capability is 7.0. To use it, install a build of torch for an older CUDA"),
        (CUDA_13, (7, 5), None),
        (CUDA_13, (8, 9), None),
        (CUDA_13, (13, 0), None),
        (["sm_70", "sm_90a"], (12, 0), "upgrade torch"),
        (["gfx942"], (9, 4), None),
    ],
    ids=["V100", "T4", "same generation", "later, by PTX", "later, without PTX", "ROCm"],
)
def test_a_gpu_is_missing_if_torch_has_no_kernels_for_it(gpu, built_for, capability, advice):
    gpu(get_arch_list=lambda: built_for, get_device_capability=lambda _: capability)
    assert advice in Cuda.why_missing(0) if advice else Cuda.why_missing(0) is None


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020).", "Update the driver"),
        (
            "CUDA driver initialization failed, you might not have a CUDA gpu.",
            "CUDA could not start: CUDA driver",
        ),
    ],
)
def test_a_driver_that_cuda_cannot_use_is_named(gpu, error, advice):
    gpu(get_device_capability=raising(RuntimeError(error)))
    assert advice in Cuda.why_missing(0)
    assert Cuda.why_unusable(0) == Cuda.why_missing(0)


def test_auto_says_why_it_passed_over_a_gpu(gpu, monkeypatch):
    monkeypatch.setattr(devices.Mps, "why_missing", lambda index: "This is no Mac.")
    gpu(get_device_capability=lambda _: (7, 0))
    with pytest.warns(TrialWarning, match="The GPU was not used. This torch has no kernels for Tesla"):
        assert devices.select(spec_of("device=auto")).kind == "cpu"
    assert "no kernels for Tesla" in devices.why_missing("gpu")


def test_a_gpu_that_is_not_there_is_missing_but_not_unusable(gpu):
    assert ("last GPU is cuda:0" in Cuda.why_missing(1), Cuda.why_unusable(1)) == (True, None)
    gpu(device_count=lambda: 0)
    assert ("finds no NVIDIA GPU" in Cuda.why_missing(0), Cuda.why_unusable(0)) == (True, None)


@pytest.mark.parametrize(
    ("message", "is_the_limit"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB.", True),
        ("Allocation on device 0 would exceed allowed memory. (out of memory)", True),
        ("CUDA error: out of memory", False),
        ("CUDA driver error: out of memory", False),
        ("Triton Error [CUDA]: out of memory", False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", False),
        ("cuFFT error: CUFFT_ALLOC_FAILED", False),
    ],
)
def test_every_wording_of_out_of_memory_is_oom(gpu, message, is_the_limit):
    status, reason = Cuda(spec_of("memory_limit=2GB"), 0).diagnose(RuntimeError(message))
    assert (status, "memory_limit=2GB" in reason) == ("oom", is_the_limit)


def test_other_errors_are_not_oom_and_a_full_gpu_is_not_blamed_on_the_limit(gpu):
    device = Cuda(spec_of("memory_limit=2GB"), 0)
    assert device.diagnose(RuntimeError("CUDA error: an illegal memory access was encountered")) is None
    gpu(mem_get_info=lambda: (0, 16 * GB))
    assert "which has 16.0 GB" in device.diagnose(RuntimeError("CUDA out of memory."))[1]


def test_memory_that_cannot_be_read_is_unknown(gpu):
    device = Cuda(spec_of("memory_limit=2GB", "compile=true"), 0)
    assert (device.has_room_for(1), device.peak().bytes, len(device.memory_now())) == (True, GB, 2)
    readings = ("mem_get_info", "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats")
    gpu(**dict.fromkeys(readings, raising(RuntimeError("not supported by this allocator"))))

    def train():
        device.start_peak()
        with device.first_run():
            return device.has_room_for(1), device.peak(), device.memory_now()

    with pytest.warns(TrialWarning, match="could not be read: not supported") as caught:
        assert train() == (False, None, {})
    assert len(caught) == 2
    assert device.diagnose(RuntimeError("CUDA out of memory."))[0] == "oom"


@pytest.fixture
def nvml(gpu, monkeypatch):
    module = SimpleNamespace(nvmlInit=lambda: None, nvmlDeviceGetHandleByUUID=str)
    monkeypatch.setitem(sys.modules, "pynvml", module)
    return module


def test_energy_is_the_growth_of_the_cards_counter(nvml):
    readings = iter([1000, 5000, 9500])
    nvml.nvmlDeviceGetTotalEnergyConsumption = lambda card: next(readings)
    meter = Cuda(spec_of(), 0).energy_meter()
    meter.begin()
    assert meter.end() == {"GPU": 4.5}


def test_a_card_without_an_energy_counter_says_so(nvml):
    nvml.nvmlDeviceGetTotalEnergyConsumption = raising(OSError("Not Supported"))
    with pytest.raises(UnsupportedError, match="no energy for Tesla"):
        Cuda(spec_of(), 0).energy_meter()


@pytest.mark.parametrize(
    ("percents", "share"),
    [([(7, 90)], 0), ([(7, 20), (8, 70), (8, 50)], 0.6), ([(900, 90)], 0), ([(900, 55), (901, 40)], 0.4)],
    ids=["alone", "beside another", "alone in a container", "beside another in a container"],
)
def test_the_share_of_the_card_that_others_take(nvml, percents, share):
    samples = [SimpleNamespace(pid=pid, smUtil=percent) for pid, percent in percents]
    nvml.nvmlDeviceGetProcessUtilization = lambda card, since: samples
    assert Cuda(spec_of(), 0).share_of_others({7}) == pytest.approx(share)
