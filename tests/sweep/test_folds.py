"""Each kind of dataset is cut into the folds that a sweep asks for."""

import numpy as np
import pytest
import torch

from tests.support.pictures import make_folder, settings

COUNT = 26


def own(kind):
    inputs = torch.randn(COUNT, 4)
    targets = {"classes": torch.arange(COUNT) % 2, "numbers": inputs[:, 0]}[kind]
    return torch.utils.data.TensorDataset(inputs, targets)


def overrides_of(kind, folder):
    numbers = np.random.default_rng(0).normal(size=(COUNT, 4))
    if kind == "npz":
        np.savez(folder / "a.npz", x=numbers, y=numbers[:, 0])
        return settings("npz", folder / "a.npz")
    if kind == "table":
        np.savetxt(folder / "a.csv", numbers, delimiter=",", header="a,b,c,d", comments="")
        return *settings("table", folder / "a.csv"), "dataset.target=d"
    if kind == "folder":
        return *settings("folder", make_folder(folder / "images", COUNT // 2)), "dataset.size=8"
    if kind == "csv":
        files = sorted(make_folder(folder / "images", COUNT // 2).glob("*/*"))
        (folder / "a.csv").write_text("\n".join(["image,label", *(f"{f},{f.parent.name}" for f in files)]))
        return *settings("csv", folder / "a.csv"), "dataset.size=8"
    if kind == "synthetic":
        return "dataset=synthetic", f"dataset.limit={COUNT}"
    (folder / "conf/dataset").mkdir(parents=True)
    (folder / "conf/dataset/own.yaml").write_text(f"_target_: {__name__}.own\nkind: {kind}")
    return ("dataset=own",)


@pytest.mark.parametrize("kind", ["synthetic", "npz", "table", "folder", "csv", "classes", "numbers"])
def test_the_last_fold_has_its_share_of_all_the_samples(tmp_path, monkeypatch, train, kind):
    monkeypatch.chdir(tmp_path)
    overrides = ("model.hidden=[4]", "+dataset.folds=3", *overrides_of(kind, tmp_path))
    last = train(*overrides, "+dataset.fold=2")
    assert (last.result.reason, last.metrics.train_samples, last.metrics.val_samples) == (None, 18, 8)
