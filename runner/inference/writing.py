"""`runner predict`: answers go to a CSV file as they come."""

import csv
import json
import re
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from runner.common.spreadsheet import as_text_cell
from runner.errors import RequestError
from runner.inference.inputs import names_a_file
from runner.inference.jobs import Progress
from runner.inference.predictor import Predictor
from runner.inference.restoring import restore
from runner.records.files import writing
from runner.records.inference import ChosenTrial, Sampling


def write_predictions(
    trial: ChosenTrial,
    progress: Progress,
    given: str,
    file: str,
    masks: tuple[str, str] | None,
    sampling: dict[str, Any],
    skip_unreadable: bool,
) -> dict[str, Any]:
    """`masks` is the folder to write masks to, and the name that it will have."""
    predictor = Predictor(restore(trial))
    is_text = predictor.preprocessing.inputs.kind == "text"
    if sampling and not is_text:
        raise RequestError(f"--{min(sampling)} is for language models. Leave it out.")
    inputs, rows, last = predictor.read(given), 0, None
    with (
        writing(Path(file)),
        Path(file).open("w", encoding="utf-8", errors="surrogateescape", newline="") as out,
    ):
        writer = csv.writer(out, lineterminator="\r\n")
        for last in predictor.answers(inputs, Sampling(**sampling), skip_unreadable):
            if masks:
                saved = map(
                    partial(_save_mask, Path(masks[0]), Path(given)), last["input"], last["prediction"]
                )
                last["prediction"] = [str(masks[1] / name) for name in saved]
            if not rows:
                writer.writerow(map(_cell, last))
            writer.writerows(zip(*(map(_cell, column) for column in last.values()), strict=True))
            progress(rows := rows + len(last["input"]), inputs.count)
    if last is None:
        raise RequestError(f"{given} holds no inputs. Check the path.")
    is_prompt = is_text and not names_a_file(given)
    tokens = predictor.preprocessing.inputs.tokens
    echo = "" if tokens and tokens.layout == "chat" else given
    return {"rows": rows, "text": echo + last["prediction"][0] if is_prompt else None}


def _save_mask(folder: Path, given: Path, name: str | int, mask: Image.Image) -> Path:
    """Returns its place in `folder`, which is the image's place in the input."""
    image, root = Path(str(name)), given.expanduser()
    place = image.relative_to(root) if root.is_dir() else Path(image.name)
    names = (f"{place.stem}{f'_{number}' * (number > 1)}.png" for number in count(1))  # For a.jpg and a.png.
    place = next(each for each in map(place.with_name, names) if not (folder / each).exists())
    (folder / place).parent.mkdir(parents=True, exist_ok=True)
    mask.save(folder / place)
    return place


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value if re.fullmatch(r"-\d+(\.\d+)?", value) else as_text_cell(value)  # As the class -1 is.
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            single = np.float32(value)
        return str(single if float(single) == value else value)  # A float32 has no further digits.
    return json.dumps(value, default=lambda array: array.tolist())
