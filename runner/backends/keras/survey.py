"""What `doctor` shows of TensorFlow."""

from contextlib import closing

from runner.backends.keras.link import Link, WorkerError, how_to_install
from runner.records.checkup import TensorFlowSurvey
from runner.spec.framework import KerasSpec


def survey(keras: KerasSpec) -> TensorFlowSurvey:
    found = TensorFlowSurvey(python=keras.interpreter)
    try:
        with closing(Link(keras, "tensorflow", "cpu")) as link:
            found = TensorFlowSurvey(python=keras.interpreter, **link.ask("survey"))
    except WorkerError as error:
        found.problem = str(error)
    if not found.gpus:
        found.advice = how_to_install("tensorflow")
    return found
