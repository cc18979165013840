"""Opens the MLflow store. A server needs only mlflow-skinny, so what a database needs is imported late."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlflow import MlflowClient

from runner.errors import RequestError
from runner.tracking.locations import DATABASE, Notify, is_shared_database, is_sqlite, sqlite_uri


def open_client(uri: str | None, notify: Notify) -> MlflowClient:
    """Open the store at `uri`, or the database in outputs/ if it is None."""
    if uri is None or is_sqlite(uri) or is_shared_database(uri):
        with _needing_sql_packages():
            from runner.tracking import database
        database.prepare(uri, notify)
    return MlflowClient(uri or sqlite_uri(DATABASE))


def renew_if_damaged(notify: Notify) -> None:
    """Make sure that outputs/ has a working database. A damaged one is kept under another name."""
    with _needing_sql_packages():
        from runner.tracking import database
    database.renew_if_damaged(notify)


@contextmanager
def _needing_sql_packages() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise RequestError(
            f"MLflow cannot use a database without {error.name}. Run: pip install alembic sqlalchemy"
        ) from None
