from tests.inference.conftest import cli, evaluate  # noqa: F401
from tests.trial.test_resume import attempt  # noqa: F401
