"""`python -m runner doctor [overrides]`: check the devices, or one training step against the CPU."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from runner.cli import doctor_report
from runner.cli.flags import Parser
from runner.cli.rows import print_download, print_row
from runner.common.text import format_bytes, format_number
from runner.config.composer import Composer
from runner.config.plan import Plan
from runner.records.checkup import (
    ADDITION_SIDE,
    ADDITIONS,
    PRODUCT_SIDE,
    MlxSurvey,
    Speed,
    StepCheck,
    Survey,
    TensorFlowSurvey,
)
from runner.records.machine_report import MachineReport
from runner.records.outputs import trial_name
from runner.records.result import Environment
from runner.spec import Spec
from runner.sweep import preflight
from runner.sweep.children import Children, NoAnswerError, environment_for

_FURTHER_GPUS = [f"cuda:{index}" for index in range(1, 16)]
_STAGES = {
    "forward": "outputs",
    "loss": "loss",
    "backward": "gradients",
    "update": "weights",
    "buffers": "buffers",
}


def main(arguments: Sequence[str]) -> int:
    parser = Parser("doctor", "Show and test the devices. With settings, check one step against the CPU.")
    parser.add_argument("overrides", nargs="*", help="key=value, as for training")
    parser.add_argument("--config-name", "-cn", help="the primary config, in place of config.yaml")
    parser.add_argument("--config-dir", "-cd", help="a further folder of configs")
    parser.add_argument(
        "--report", action="store_true", help="also time a standard sweep, and write a file to share"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"default: {doctor_report.DEFAULT_FILE}")
    flags = parser.parse_intermixed_args(arguments)
    if flags.report and (flags.config_name or flags.config_dir):
        parser.error("--report runs a standard sweep, and takes no configs")
    if flags.out and not flags.report:
        parser.error("--out is for --report")
    if flags.report:
        plan = doctor_report.standard_plan(flags.overrides)
        return _report(plan, flags.out or doctor_report.DEFAULT_FILE, arguments)
    plan = Plan(Composer(flags.overrides, flags.config_name, flags.config_dir))
    checks_step = flags.config_name or any(not word.startswith("keras.") for word in flags.overrides)
    # Check each distinct setting once, whatever `repeats` is.
    steps = list({repr(spec): spec for spec in plan.specs}.values()) if checks_step else []
    without_torch_module = [spec for spec in steps if not spec.trains_torch_module]
    steps = [spec for spec in steps if spec.trains_torch_module]

    with closing(Children(reuse_imports=True)) as children:
        children.warm_up()
        if checks_step:
            preflight.check_devices(plan.specs, ["doctor", *arguments], children)
            preflight.fetch_data(steps, print_download)
        surveys, _ = _show_devices(plan.specs[0], children, timed=not checks_step)
        passed = [not survey.problem for survey in surveys.values()]
        if not checks_step and surveys["cpu"].environment.os:  # Otherwise torch does not load.
            _show_mlx(plan.specs[0], children)
        if without_torch_module or not steps:
            _show_tensorflow(plan.specs[0], children)
        if without_torch_module:
            print_row("keras", "Its steps are not checked. That needs framework=torch.")
        passed += [_show_step(spec, plan.keys, children).passed for spec in steps]
    if not steps:
        print("\nTo check a model's step against the CPU: python -m runner doctor model=resnet18 batch=64")
    return 0 if all(passed) else 1


def _report(plan: Plan, file: Path, arguments: Sequence[str]) -> int:
    """The file is written whatever fails, since that is what its reader most wants to know."""
    doctor_report.check_writable(file)
    with closing(Children(reuse_imports=True)) as children:
        children.warm_up()
        preflight.check_devices(plan.specs, ["doctor", *arguments], children)
        surveys, missing = _show_devices(plan.specs[0], children, timed=True)
        has_torch, checked = bool(surveys["cpu"].environment.os), _steps_to_check(plan, surveys)
        mlx = _show_mlx(plan.specs[0], children) if has_torch else None
        if mlx and mlx.gpu in surveys and plan.specs[0].device != "cpu":
            checked += [s.model_copy(update={"framework": "mlx", "compile": True}) for s in checked]
            plan = doctor_report.with_mlx(plan)
        sweep = doctor_report.sweep_record(plan)
        report = MachineReport(
            devices=surveys, missing_devices=missing, mlx=mlx, steps={}, sweep=sweep, results=[]
        )
        if has_torch:
            for spec in checked:
                keys = [] if spec.computes_in_torch else ["framework"]
                name = trial_name(spec.as_config(), ["model", "precision", *keys])
                report.steps[name] = _show_step(spec, keys, children)
            report.results = doctor_report.run_standard_sweep(plan, report.sweep, children)
    doctor_report.write_and_show(report, file)
    return 1 if report.failed_checks or any(result.status != "ok" for result in report.results) else 0


def _steps_to_check(plan: Plan, surveys: dict[str, Survey]) -> list[Spec]:
    """Each model at its smallest batch. Half precision is checked only on a GPU: a CPU may emulate it."""
    gpu = next((survey for name, survey in surveys.items() if name != "cpu"), None)
    precisions = gpu.precisions if gpu and plan.specs[0].device != "cpu" else []
    models = {spec.model.name: spec for spec in sorted(plan.specs, key=lambda spec: -spec.batch)}
    return [
        spec.model_copy(update={"precision": precision})
        for spec in models.values()
        for precision in precisions or ["fp32"]
    ]


def _show_devices(spec: Spec, children: Children, timed: bool) -> tuple[dict[str, Survey], dict[str, str]]:
    """Returns the devices that are there, and why the others are not."""
    try:
        missing = preflight.missing_devices(["mps", "cuda", *_FURTHER_GPUS], children)
    except NoAnswerError as error:
        print_row("torch", f"does not load. {error} Reinstall it: pip install --force-reinstall torch")
        return {"cpu": Survey(environment=Environment(), problem=f"torch does not load. {error}")}, {}
    surveys: dict[str, Survey] = {}
    for name in ["cpu", "mps", "cuda", *(name for name in _FURTHER_GPUS if name not in missing)]:
        if name in missing:
            print_row(name, f"Not available. {missing[name]}")
            continue
        survey = surveys[name] = _survey(spec.model_copy(update={"device": name}), children, timed)
        if name == "cpu" and survey.environment.os:
            _show_host(survey.environment)
        _show_device(name, survey, surveys["cpu"])
    return surveys, {name: why for name, why in missing.items() if name not in _FURTHER_GPUS}


def _survey(spec: Spec, children: Children, timed: bool) -> Survey:
    try:
        arguments = [spec.as_config(), timed]
        answer = children.ask("survey_device", arguments, environment_for(spec), preflight.PROBE_SECONDS)
    except NoAnswerError as error:
        return Survey(environment=Environment(), problem=str(error))
    return Survey.model_validate_json(answer)


def _show_host(host: Environment) -> None:
    print_row("system", f"{host.os}, {host.cpu_count} cores")
    print_row("versions", ", ".join(f"{name} {version}" for name, version in host.versions.items()))
    print()


def _show_device(name: str, survey: Survey, cpu: Survey) -> None:
    found, lines = survey.environment, []
    if found.chip:
        extra_versions = [
            f"{key} {value}" for key, value in found.versions.items() if key not in cpu.environment.versions
        ]
        lines.append(", ".join([found.chip, format_bytes(found.device_memory_bytes or 0), *extra_versions]))
        lines.append(f"Precisions: {', '.join(survey.precisions) or 'none'}")
    lines += [f"No {precision}: {reason}" for precision, reason in survey.refused.items()]
    if survey.energy_meter or survey.no_energy:
        lines.append(f"Energy: {survey.energy_meter or f'unknown. {survey.no_energy}'}")
    if survey.speed:
        lines += _speed_lines(survey.speed, None if survey is cpu else cpu.speed)
    if survey.problem:
        lines.append(f"Failed. {survey.problem}")
    print_row(name, *lines)


def _speed_lines(speed: Speed, cpu: Speed | None) -> list[str]:
    gigaflops = 2 * PRODUCT_SIDE**3 / speed.product_seconds / 1e9
    additions = f"{ADDITIONS} additions of {ADDITION_SIDE}x{ADDITION_SIDE}: {_ms(speed.additions_seconds)}"
    product = f"Product of {PRODUCT_SIDE}x{PRODUCT_SIDE}: {_ms(speed.product_seconds)}"
    product += f", {format_number(gigaflops)} GFLOP/s"
    if cpu:
        additions += f" ({format_number(cpu.additions_seconds / speed.additions_seconds)}x the CPU)"
        product += f" ({format_number(cpu.product_seconds / speed.product_seconds)}x the CPU)"
    return [additions, product]


def _show_mlx(spec: Spec, children: Children) -> MlxSurvey:
    """MLX is optional, so a problem with it does not fail the command."""
    survey = MlxSurvey(problem=spec.model_copy(update={"framework": "mlx"}).why_framework_missing)
    if not survey.problem:
        try:
            survey = MlxSurvey.model_validate_json(
                children.ask("survey_mlx", [], {}, preflight.PROBE_SECONDS)
            )
        except NoAnswerError as error:
            survey.problem = str(error)
    sees = f"It sees a GPU: {survey.gpu}." if survey.gpu else "It sees no GPU."
    print_row(
        "mlx", f"Not available. {survey.problem}" if survey.problem else f"MLX {survey.version}. {sees}"
    )
    return survey


def _show_tensorflow(spec: Spec, children: Children) -> None:
    """TensorFlow is optional, so a problem with it does not fail the command."""
    try:
        answer = children.ask("survey_tensorflow", [spec.as_config()], {}, preflight.PROBE_SECONDS)
        survey = TensorFlowSurvey.model_validate_json(answer)
    except NoAnswerError as error:
        survey = TensorFlowSurvey(python=spec.keras.interpreter, problem=str(error))
    if survey.problem:
        lines = [f"Not available, and only needed for framework=keras. {survey.problem}"]
    else:
        versions = ", ".join(f"{name} {version}" for name, version in survey.versions.items())
        sees = f"It sees a GPU: {', '.join(survey.gpus)}." if survey.gpus else "It sees no GPU."
        lines = [f"{versions}, in {survey.python}", sees]
    print_row("tensorflow", *lines, *filter(None, [survey.advice]))


def _show_step(spec: Spec, keys: list[str], children: Children) -> StepCheck:
    print()
    print_row(
        "step", trial_name(spec.as_config(), list(dict.fromkeys(["model", "precision", "batch", *keys])))
    )
    try:
        seconds = spec.timeout or spec.stall_timeout
        answer = children.ask("check_step", [spec.as_config(), True], environment_for(spec), seconds)
        check = StepCheck.model_validate_json(answer)
    except NoAnswerError as error:
        check = StepCheck(problem=str(error))
    if check.worst:
        print_row("speed-ups", ", ".join(check.speedups) or "none")
    for worst in check.worst:
        size = "not finite" if worst.error is None else f"error {worst.error:.1e}"
        where = f"worst in layer {worst.layer}"
        if worst.stage == "loss":
            where = f"{_loss(check.loss)} against {_loss(check.cpu_loss)}"
        print_row(_STAGES[worst.stage], f"{size} of {worst.tolerance:.1e} allowed, {where}")
    if check.missing_on_mps:
        print_row(
            "MPS lacks",
            ", ".join(check.missing_on_mps),
            "mps.fallback=true runs these on the CPU, more slowly.",
        )
    elif check.missing_on_mps is not None:
        print_row("MPS lacks", "none of this step's operators")
    print_row("passed" if check.passed else "FAILED", check.verdict, *check.warnings)
    return check


def _ms(seconds: float) -> str:
    return f"{format_number(1000 * seconds)} ms"


def _loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.6f}"
