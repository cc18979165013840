"""The files of a Hugging Face model, in a folder or on the Hub, and what they say besides the weights."""

import importlib.util
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.common.redaction import hide_secrets
from runner.common.text import did_you_mean, first_line
from runner.errors import RequestError

# The config, the tokenizer, its chat template, and the image processor.
_DESCRIPTION = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.codes")
# Many repositories hold the same weights in several formats. The first that is there is taken.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_LOG_IN = "log in with `hf auth login`"


def require_packages(setting: str, *names: str) -> None:
    if missing := [name for name in names if not importlib.util.find_spec(name)]:
        raise RequestError(f"{setting} needs the extra `hf`: pip install {' '.join(missing)}")


def model_folder(
    repo: str, revision: str | None, *, weights: bool = False, code: bool = False, refresh: bool = False
) -> Path:
    """`repo` is an absolute path, or a name. The Hub is asked only if files are lacking, or to `refresh`."""
    require_packages("model=hf", "transformers")
    folder = Path(repo)
    if not folder.is_absolute():
        cached = _cached(repo, revision)
        if not cached or _lacking(cached, weights):
            folder = _download(repo, revision, weights, code)
        else:
            folder = _refreshed(repo, revision, weights, code) if refresh else cached
    elif not folder.is_dir():
        raise RequestError(
            f"There is no folder {repo}. Give model.repo one, or a name on the Hub such as owner/name."
        )
    if lacking := _lacking(folder, weights):
        raise RequestError(f"{repo} {lacking}")
    return folder


def description_files(folder: Path) -> list[Path]:
    """All that a model needs but its weights: the config, the tokenizer or image processor, and any code."""
    files = {file for pattern in (*_DESCRIPTION, "*.py") for file in folder.glob(pattern)}
    return sorted(file for file in files if not file.name.endswith(".index.json"))


@dataclass(frozen=True)
class TrainedOn:
    """The images that published weights were trained on."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: int


def trained_images(folder: Path) -> TrainedOn | None:
    """From the image processor's file, which can be read without torch. None if there is none."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        given = json.loads((folder / "preprocessor_config.json").read_bytes())
        size = given["crop_size" if given.get("do_center_crop") else "size"]
        side = size if isinstance(size, int) else min(filter(None, size.values()))
        if not given.get("do_normalize", True):
            return TrainedOn((0.0,) * 3, (1.0,) * 3, side)
        return TrainedOn(tuple(given["image_mean"]), tuple(given["image_std"]), side)
    return None


def load_config(folder: Path, repo: str, trust_remote_code: bool, changes: Mapping[str, Any]) -> Any:
    with explaining(repo) as transformers:
        config, unknown = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=trust_remote_code, return_unused_kwargs=True, **changes
        )
    for key in unknown.keys() & changes.keys():
        hint = did_you_mean(key, config.to_dict()) or " See its config.json."
        raise RequestError(f"model.config: {repo} has no setting '{key}'.{hint}")
    return config


def load_tokenizer(folder: Path, repo: str, trust_remote_code: bool) -> Any:
    """It pads on the right, and with the end token if it has no other. So padding is told by length."""
    with explaining(f"the tokenizer of {repo}") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code, padding_side="right"
        )
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise RequestError(f"{repo} has no tokenizer. Save one there, with its save_pretrained.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yields transformers, without its progress bars or its report on a new head."""
    import transformers  # Late: it is optional, and takes seconds.

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def explaining(what: str, purpose: str = "be used") -> Iterator[Any]:
    """Yields transformers, and turns its errors into messages about `what`."""
    try:
        with quiet_transformers() as transformers:
            yield transformers
    except (MemoryError, RequestError):
        raise
    except Exception as error:  # A damaged file can raise any kind of error.
        if "allocate memory" in str(error):
            raise
        if "trust_remote_code" in str(error):
            raise RequestError(
                f"Loading {what} would run the repository's own code. Read that code, and if you trust it, "
                "add model.trust_remote_code=true."
            ) from None
        if "Unrecognized configuration class" in str(error):
            raise RequestError(f"{what} cannot {purpose}. Choose another model.repo.") from None
        raise RequestError(
            f"Cannot load {what}: {first_line(error)[:300].rstrip('.')}. Check its files and model.config."
        ) from error


def _lacking(folder: Path, weights: bool) -> str | None:
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            return "holds only an adapter. Give model.repo a whole model, such as one that `export` wrote."
        return "has no config.json, so it is not a model in transformers' format. Correct model.repo."
    if weights and not _has_weights(folder):
        return "has no weights for PyTorch. Correct model.repo, or set model.pretrained=false."
    return None


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def _cached(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # The download will say what is wrong with the name.
        if isinstance(config := try_to_load_from_cache(repo, "config.json", revision=revision), str):
            return Path(config).parent
    return None


def _refreshed(repo: str, revision: str | None, weights: bool, code: bool) -> Path:
    """Without the progress bar, which would show even when nothing has changed."""
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    with warnings.catch_warnings(action="ignore"):  # The environment may have a say in this.
        disable_progress_bars()
        try:
            return _download(repo, revision, weights, code)
        finally:
            enable_progress_bars()


def _download(repo: str, revision: str | None, weights: bool, code: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        wanted = [*_DESCRIPTION, *["*.py"] * code, *patterns]
        return Path(snapshot_download(repo, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))

    try:
        folder = fetch(*_WEIGHTS[:weights])
        return fetch(*_WEIGHTS) if weights and not _has_weights(folder) else folder
    except Exception as error:  # The library passes on the errors of its HTTP client.
        raise RequestError(_explain(error, repo, revision)) from None


def _explain(error: BaseException, repo: str, revision: str | None) -> str:
    from huggingface_hub import errors, get_token

    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then {_LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision '{revision}'. Correct model.revision."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"There is no folder {repo}, and the Hub has no such model. Correct model.repo. "
            f"For a private model, {_LOG_IN}."
        )
    said = first_line(error)
    said = hide_secrets(said.replace(token, "***") if (token := get_token()) else said)[:200].rstrip(".")
    return f"Cannot download {repo}: {said}. Check the network and the disk, or give model.repo a folder."
