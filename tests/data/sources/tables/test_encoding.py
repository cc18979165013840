"""What the model gets from a table, how its rows are split, and what the user is warned of."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold, TimeSeriesSplit
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from runner.errors import RequestError
from tests.support.tables import houses, read_frame


def test_the_inputs_are_scikit_learns_fitted_on_the_training_rows(tmp_path):
    table = houses().drop(columns="sold")
    data, warned = read_frame(tmp_path, table)
    trained = table.iloc[data.rows["train"]]
    scaler = StandardScaler().fit(trained[["area", "rate", "price"]])
    towns = OneHotEncoder(sparse_output=False).fit(trained[["town"]])
    for part, rows in data.rows.items():
        some = table.iloc[rows]
        area, rate, price = np.nan_to_num(scaler.transform(some[["area", "rate", "price"]])).T
        expected = np.column_stack([area, some.area.isna(), towns.transform(some[["town"]]), rate])
        np.testing.assert_allclose(data.inputs[part], expected, atol=1e-6)
        np.testing.assert_allclose(data.labels[part][:, 0], price, atol=1e-6)
    assert sorted(np.concatenate(list(data.rows.values()))) == list(range(60))
    assert not warned


def test_a_date_gives_its_time_and_its_place_in_the_year_and_the_week(tmp_path):
    table = houses()[["sold", "price"]]
    data, _ = read_frame(tmp_path, table)
    sold, inputs = table.sold[data.rows["train"]], data.inputs["train"]
    days = (sold - pd.Timestamp("1970-01-01")).dt.days.to_numpy()
    np.testing.assert_allclose(inputs[:, 0], (days - days.mean()) / days.std(), atol=1e-6)
    year, week = 2 * np.pi * (sold.dt.dayofyear - 1) / 365, 2 * np.pi * (sold.dt.dayofweek - 3) / 7
    expected = np.column_stack([np.sin(year), np.cos(year), np.sin(week), np.cos(week)])
    np.testing.assert_allclose(inputs[:, 1:], expected, atol=0.03)


def test_rare_categories_share_an_input_and_codes_are_no_numbers(tmp_path):
    table = houses().assign(zip=np.resize(["01067", "80331"], 60), kind=[*"aaabbc"] * 10)
    data, warned = read_frame(tmp_path, table[["zip", "kind", "price"]], max_categories=2)
    zips, kinds = data.table_encoding.columns
    assert (zips.categories, kinds.categories, kinds.has_other) == (("01067", "80331"), ("a", "b"), True)
    assert (data.inputs["val"][:, -1] == (table.kind[data.rows["val"]] == "c")).all()
    assert "codes such as 01067" in warned


def folds_of(folder, table, **keys):
    return [read_frame(folder, table, split={"folds": 3, "fold": n}, **keys)[0].rows for n in range(3)]


@pytest.mark.parametrize(
    ("keys", "folds"), [({}, KFold(3, shuffle=True, random_state=0)), ({"time": "sold"}, TimeSeriesSplit(3))]
)
def test_the_folds_are_scikit_learns(tmp_path, keys, folds):
    table = houses()
    order = np.argsort(table.sold.to_numpy()) if keys else np.arange(60)
    for rows, (train, val) in zip(folds_of(tmp_path, table, **keys), folds.split(order), strict=True):
        assert (set(rows["train"]), set(rows["val"])) == (set(order[train]), set(order[val]))


@pytest.mark.parametrize("keys", [{"group": "agent"}, {"time": "sold"}, {"group": "agent", "time": "sold"}])
def test_no_group_is_on_both_sides_and_no_training_row_is_later(tmp_path, keys):
    table = houses()
    table["agent"] = [f"agent {rank // 5}" for rank in table.sold.rank().astype(int) + table.index % 4]
    data, _ = read_frame(tmp_path, table, **keys)
    for rows in (data.rows, *folds_of(tmp_path, table, **keys)):
        train, val = table.iloc[rows["train"]], table.iloc[rows["val"]]
        assert "group" not in keys or not set(train.agent) & set(val.agent)
        assert "time" not in keys or train.sold.max() < val.sold.min()
    assert 8 <= len(data.rows["val"]) <= 16
    assert ("agent" in [column.name for column in data.table_encoding.columns]) == ("group" not in keys)


def test_a_column_may_name_each_rows_part(tmp_path):
    table = houses().assign(set=["Train"] * 40 + ["valid"] * 15 + ["test"] * 5)
    rows = read_frame(tmp_path, table, split_column="set")[0].rows
    assert [list(rows[part]) for part in ("val", "test")] == [list(range(40, 55)), list(range(55, 60))]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda t: t.assign(houseId=t.index * 37), "'houseId' looks like an ID"),
        (lambda t: t.assign(n=t.index), "'n' looks like an ID"),
        (lambda t: t.assign(code=[f"H{n}x" for n in t.index]), "'code' looks like an ID, and is left out"),
        (lambda t: t.assign(tax=np.log(t.price)), "'tax' alone gives away the target 'price'"),
        (lambda t: t.assign(price=t.town.map(str.upper)), "'town' alone gives away the target 'price'"),
        (lambda t: pd.concat([t, t]), "validation samples are also in the training set"),
        (lambda t: t.assign(one=1), "the same in every training row: 'one'"),
        (lambda t: t.assign(ad=[f"a fine house, number {n}" for n in t.index]), "'ad' is left out"),
        (lambda t: t.assign(price=t.price.mask(t.index == 4)), "1 of the 60 rows are left out"),
    ],
)
def test_what_would_mislead_is_warned_of(tmp_path, change, warning):
    assert warning in read_frame(tmp_path, change(houses()))[1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": None}, "Say which to predict"),
        ({"target": "prise"}, "no column 'prise'.*Did you mean"),
        ({"target": "sold"}, "holds dates"),
        ({"ignore": "Price"}, "in dataset.target and in dataset.ignore"),
        ({"ignore": ["area", "town", "sold", "rate"]}, "nothing to learn from"),
        ({"time": "town"}, "have no order"),
        ({"group": "area"}, "line 5: 'area' is missing, and it decides the split"),
        ({"group": "town", "split": {"folds": 4, "fold": 0}}, "only 3 groups for 4 folds"),
    ],
)
def test_a_wrong_request_is_explained(tmp_path, keys, message):
    with pytest.raises(RequestError, match=message):
        read_frame(tmp_path, houses(), **keys)
