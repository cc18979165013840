"""The benchmark of `activations` asks for valid trials, and compares each with the `keep` of its round."""

from benchmarks import activations, cases
from runner.records.result import Environment, Metrics
from tests.support import spec_of
from tests.support.stacks import ON_DISK


def table(monkeypatch, capsys, device, rounds, metrics_of):
    def measure(case):
        spec = spec_of(*{override.partition("=")[0]: override for override in case}.values())
        assert spec.batch * spec.accumulation == 16
        environment = Environment(device=device).model_dump()
        return {"status": "ok", "metrics": metrics_of(spec).model_dump(), "environment": environment}

    monkeypatch.setattr(cases, "run", lambda trials, *_, **__: list(map(measure, trials)))
    monkeypatch.setattr(activations, "disk_bandwidth", lambda _: activations.Bandwidth("disk", 1e9, 2e9))
    monkeypatch.setattr(activations, "pcie_bandwidth", lambda: activations.Bandwidth("PCIe", 50e9, 25e9))
    activations.report([activations.WORKS[0]], device, rounds, ON_DISK)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_the_table_has_the_medians_and_checks_the_target(monkeypatch, capsys):
    step_ms = {"keep": iter([100, 100, 100, 200, 400]), "disk": iter([110, 110, 300, 480])}

    def metrics_of(spec):
        return Metrics(
            step_ms=next(step_ms[spec.activations]) if spec.activations in step_ms else 1,
            peak_memory_bytes=100_000_000 if spec.activations == "disk" else 600_000_000,
            spill_bytes_per_step=180_000_000 if spec.activations == "disk" else None,
        )

    assert (
        "| gpt-16 | disk | 100 | 6.0x | 300 | 1.20x (1.10 to 1.50) | 180 "
        "| disk, 1.0 GB/s out and 2.0 back | 270 | 5x in 1.3x: met |"
    ) in table(monkeypatch, capsys, "cpu", 3, metrics_of)


def test_on_cuda_each_mode_stands_beside_its_limit_and_its_own_kind_of_keep(monkeypatch, capsys):
    def metrics_of(spec):
        step_ms = {"keep": 6 if spec.compile else 9, "recompute": 12}.get(spec.activations, 33)
        written = {"host": 500_000_000, "both": 1_000_000}.get(spec.activations)
        return Metrics(step_ms=step_ms, peak_memory_bytes=10**6, spill_bytes_per_step=written)

    lines = table(monkeypatch, capsys, "cuda", 1, metrics_of)
    assert {
        "| gpt-16 | host | 1 | 1.0x | 33.0 | 3.67x | 500 | PCIe, 50.0 GB/s out and 25.0 back | 30.0 | |",
        "| gpt-16 | both | 1 | 1.0x | 33.0 | 3.67x | 1 | arithmetic | 12.0 | |",
        "| gpt-16 | recompute | 1 | 1.0x | 12.0 | 1.33x | | arithmetic | 12.0 | 1.5x: met |",
        "| gpt-16 | recompute, compiled | 1 | 1.0x | 12.0 | 2.00x | | arithmetic | 8.0 | 1.5x: MISSED |",
    } <= set(lines)
