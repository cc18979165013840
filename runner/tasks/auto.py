"""`task=auto`."""

from runner.tasks.base import Task
from runner.tasks.classification import Classification
from runner.tasks.language_model import LanguageModel


def choose(modality: str) -> tuple[str, type[Task]]:
    """The name and the class of the task that suits the data."""
    return ("language_model", LanguageModel) if modality == "text" else ("classification", Classification)
