"""Running `predict`, `evaluate` or `export` in a child process, and showing how far it is."""

import json
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from runner.cli.flags import Parser
from runner.cli.progress import ProgressDisplay
from runner.common import own_code
from runner.common.redaction import hide_secrets
from runner.errors import JobError, RequestError
from runner.records.inference import Answer, ChosenTrial, progress_file
from runner.sweep.children import Children, NoAnswerError, environment_for

_POLL_SECONDS = 0.1


def add_weights_flag(parser: Parser) -> None:
    parser.add_argument(
        "--weights",
        choices=["best", "last"],
        help="best.pt or checkpoint.pt (default: last, or best if the trial had patience)",
    )


def run_job(job: str, label: str, trial: ChosenTrial, **options: Any) -> dict[str, Any]:
    """Call the function that `job` names, print its warnings, and return what it found."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with tempfile.TemporaryDirectory() as scratch, closing(Children(reuse_imports=False)) as children:
        answer_file, log = Path(scratch, "answer.json"), Path(scratch, "log")
        arguments = [str(answer_file), job, trial.model_dump(mode="json"), options]
        stored = {own_code.IMPORT_FROM: str(trial.folder.code_dir)} if trial.uses_stored_code else {}
        try:
            with (
                ProgressDisplay(console) as display,
                children.start("use_trial", arguments, log, environment_for(trial.spec) | stored) as child,
            ):
                while (code := child.wait(_POLL_SECONDS)) is None:
                    with suppress(OSError, ValueError):  # It is not there yet, or is being written.
                        display.counting(label, *json.loads(progress_file(answer_file).read_text()))
        except NoAnswerError as error:
            raise JobError(str(error)) from None
        if not answer_file.exists():
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise JobError(f"Its process {ending}. {last_line}".strip())
        answer = Answer.model_validate(json.loads(answer_file.read_text()))
    for sentence in answer.warnings:
        print(sentence, file=sys.stderr)
    if answer.reason:
        raise (RequestError if answer.is_wrong_request else JobError)(hide_secrets(answer.reason))
    return answer.content
