"""The jobs that a child process does for `doctor` and `verify=true`. Failures are returned, not raised."""

import traceback

import torch

from runner import devices
from runner.common.text import first_line
from runner.devices import failures
from runner.devices.base import DTYPES, Device
from runner.devices.environment import describe_host
from runner.errors import UnsupportedError
from runner.records.checkup import StepCheck, Survey
from runner.spec import Spec
from runner.tools.doctor.comparison import compare_step
from runner.tools.doctor.mps_operators import missing_on_mps
from runner.tools.doctor.speed import time_device


def survey_device(spec: Spec, timed: bool) -> Survey:
    survey, device = Survey(environment=describe_host()), None
    try:
        device = devices.select(spec.model_copy(update={"precision": "fp32"}))
        device.describe(survey.environment)
        for precision in DTYPES:
            try:
                _try_precision(devices.select(spec.model_copy(update={"precision": precision})))
                survey.precisions.append(precision)
            except (UnsupportedError, RuntimeError, TypeError) as error:
                survey.refused[precision] = first_line(error)
        try:
            survey.energy_meter = device.energy_meter().name
        except UnsupportedError as error:
            survey.no_energy = str(error)
        if timed:
            survey.speed = time_device(device)
    except Exception as error:
        survey.problem = _explain(error, spec, device)
    return survey


def check_step(spec: Spec, list_operators: bool = False) -> StepCheck:
    check, device = StepCheck(environment=describe_host()), None
    try:
        # This comes first, because on MPS a missing operator ends the comparison.
        if list_operators and spec.computes_in_torch:
            check.missing_on_mps = missing_on_mps(spec)
        device = devices.select(spec)
        device.describe(check.environment)
        if spec.framework == "mlx":
            from runner.tools.doctor.mlx_comparison import compare_mlx_step  # MLX is optional.

            compare_mlx_step(spec, device, check)
        else:
            compare_step(spec, device, check)
    except Exception as error:
        check.problem = _explain(error, spec, device)
    return check


def _try_precision(device: Device) -> None:
    weight = torch.ones(8, 8, device=device.torch, requires_grad=True)
    with device.autocast():
        product = weight @ weight
    if product.dtype != device.dtype:
        raise UnsupportedError("Autocast does not use it here.")
    device.scaler().scale(product.float().mean()).backward()
    device.synchronize()


def _explain(error: Exception, spec: Spec, device: Device | None) -> str:
    traceback.print_exc()
    return failures.explain(error, spec, device)[1].removesuffix(failures.SEE_LOG)
