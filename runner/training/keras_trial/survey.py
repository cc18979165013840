"""What `doctor` shows of TensorFlow."""

from contextlib import closing

from runner.checkup import TensorFlowSurvey
from runner.spec.framework import KerasSpec
from runner.training.keras_trial.link import Link, WorkerError, how_to_install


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
