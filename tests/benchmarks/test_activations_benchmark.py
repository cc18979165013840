"""The benchmark of `activations` asks for valid trials, and compares each with the `keep` of its round."""

from benchmarks import activations, cases
from runner.records.result import Environment, Metrics
from tests.support import spec_of


def test_the_table_has_the_medians_and_checks_the_target(monkeypatch, capsys, tmp_path):
    step_ms = {"keep": iter([100, 100, 100, 200, 400]), "disk": iter([110, 110, 300, 480])}

    def measure(case):
        spec = spec_of(*{override.partition("=")[0]: override for override in case}.values())
        assert spec.batch * spec.accumulation == 16
        metrics = Metrics(
            step_ms=next(step_ms[spec.activations]) if spec.activations in step_ms else 1,
            peak_memory_bytes=100_000_000 if spec.activations == "disk" else 600_000_000,
        )
        environment = Environment(device="cpu").model_dump()
        return {"status": "ok", "metrics": metrics.model_dump(), "environment": environment}

    monkeypatch.setattr(cases, "run", lambda trials, *_, **__: list(map(measure, trials)))
    activations.report([activations.WORKS[0]], "cpu", rounds=3, folder=tmp_path)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "| gpt-16 | disk | 100 | 6.0x | 300 | 1.20x (1.10 to 1.50) | 5x in 1.3x: met |" in lines
