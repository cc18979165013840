"""Turns a stored trial's settings into a folder of configs, so that overrides and sweeps apply to them."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from runner.common.redaction import HIDDEN, map_strings, without_secrets
from runner.config.repeating import OF_THE_SWEEP
from runner.config.source import DEFAULTS
from runner.spec import GROUPS, Spec

# The name of the primary config, and of the option in each group.
STORED = "stored_trial"


def write_configs(spec: Spec, folder: Path) -> None:
    # The values are resolved already, so what looks like an interpolation in them is text.
    settings = without_secrets(map_strings(spec.as_config(), lambda text: text.replace("${", "\\${")))
    if HIDDEN in (settings["tracking"]["uri"] or ""):
        settings["tracking"]["uri"] = None  # MLFLOW_TRACKING_URI has to supply the password again.
    for group in GROUPS:
        _write(folder / group / f"{STORED}.yaml", settings.pop(group))
    # It builds on the built-in defaults, since the user's config.yaml may have gained settings since.
    defaults = [DEFAULTS, *({f"override /{group}": STORED} for group in GROUPS), "_self_"]
    kept = {key: value for key, value in settings.items() if key not in OF_THE_SWEEP}
    _write(folder / f"{STORED}.yaml", {"defaults": defaults, **kept})


def _write(file: Path, content: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(OmegaConf.to_yaml(content), encoding="utf-8")
