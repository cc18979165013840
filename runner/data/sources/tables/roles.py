"""Which of a table's columns are learned, which are learned from, and which decide the split."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.data.sources.tables.headings import find_columns, quoted
from runner.errors import RequestError
from runner.spec.table import TableOptions


@dataclass(frozen=True)
class Roles:
    targets: list[str]
    inputs: list[str]
    # Those that are categories, whatever they look like.
    categories: list[str]
    group: str | None
    time: str | None
    split: str | None
    # With these, the other columns are not learned from.
    texts: Sequence[str] = ()

    @property
    def required(self) -> list[str]:
        """The columns in which a row needs a value."""
        return [*self.targets, *filter(None, (self.group, self.time, self.split))]


def assign_roles(source: str, headings: Sequence[str], options: TableOptions) -> Roles:
    def columns(key: str) -> list[str]:
        given = getattr(options, key) or ()
        names = [given] if isinstance(given, str) else given
        return list(dict.fromkeys(find_columns(source, headings, names, f"Correct dataset.{key}.")))

    if not (targets := columns("target")):
        raise RequestError(
            f"{source} has the columns {quoted(headings, 12)}. Say which to predict: dataset.target=NAME."
        )
    for key in ("text", "ignore", "group", "split_column"):
        if both := [name for name in columns(key) if name in targets]:
            raise RequestError(f"{quoted(both)} is in dataset.target and in dataset.{key}. Keep it in one.")
    group, split = columns("group"), columns("split_column")
    # No group of the validation set is seen in training, so a model could learn nothing of use from it.
    unused = {*targets, *columns("ignore"), *group, *split}
    inputs = [] if options.text else [name for name in headings if name not in unused]
    group_name, time_name, split_name = (next(iter(each), None) for each in (group, columns("time"), split))
    categories = [*columns("categories"), *group, *split]
    return Roles(targets, inputs, categories, group_name, time_name, split_name, columns("text"))
