"""Small tables, and what the product reads from them."""

import warnings

import numpy as np
import pandas as pd

from runner.data.sources.cache import Cache
from runner.data.sources.tables.source import read_table
from runner.errors import TrialWarning
from runner.spec.components import DatasetSpec


def houses(count=60, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "area": random.normal(1200, 300, count).round(2),
            "town": random.choice(["Bath", "Köln", "York"], count),
            "sold": pd.Timestamp("2020-01-13") + pd.to_timedelta(random.permutation(count) * 17, "D"),
            "rate": random.uniform(1, 9, count).round(1),
        }
    )
    table["price"] = (150 * table.area + random.normal(0, 40_000, count)).round(2)
    table.loc[3::7, "area"] = None
    return table


def read(path, target="price", wanted="auto", split=None, **keys):
    """The encoded table and its warnings. `split` has keys of `dataset` such as `folds`."""
    dataset = DatasetSpec(name="table", _target_="a.b", **(split or {}))
    with warnings.catch_warnings(record=True, action="always", category=TrialWarning) as caught:
        data = read_table(path, Cache(path.parent / "data"), dataset, wanted, target=target, **keys)
    return data, " ".join(str(each.message) for each in caught)


def read_frame(folder, table, *arguments, **keys):
    table.to_csv(folder / "table.csv", index=False)
    return read(folder / "table.csv", *arguments, **keys)


def assert_same(data, other):
    for part in other.inputs:
        np.testing.assert_allclose(data.inputs[part], other.inputs[part], atol=1e-6)
        np.testing.assert_allclose(data.labels[part], other.labels[part], atol=1e-6)
