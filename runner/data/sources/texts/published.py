"""The labelled texts of the fine-tuning recipes."""

import io

import numpy as np
import pandas as pd

from runner.data.sources.texts.labelled_texts import LabelledTexts
from runner.records.targets import TargetInfo


def sms_spam(files: dict[str, bytes]) -> LabelledTexts:
    """Raschka's balanced split, draw for draw. It depends on pandas' default quoting, which joins 3 lines."""
    messages = pd.read_csv(io.BytesIO(files["sms.tsv"]), sep="\t", names=["label", "text"])
    ham, spam = (messages[messages.label == label] for label in ("ham", "spam"))
    balanced = pd.concat([ham.sample(len(spam), random_state=123), spam]).sample(frac=1, random_state=123)
    ends = np.cumsum([int(len(balanced) * share) for share in (0.7, 0.1)])
    rows = dict(zip(("train", "val", "test"), np.split(np.arange(len(balanced)), ends), strict=True))
    labels = (balanced.label == "spam").to_numpy(np.int64)
    info = TargetInfo(kind="classes", names=["ham", "spam"], reason="each message is ham or spam")
    return LabelledTexts(
        {"text": balanced.text.tolist()}, {part: labels[each] for part, each in rows.items()}, rows, info
    )


def stsb(files: dict[str, bytes]) -> LabelledTexts:
    """The scores stay on their scale of 0 to 5, as in GLUE."""
    train, dev = (
        pd.read_csv(io.BytesIO(files[f"stsb-en-{part}.csv"]), names=["sentence1", "sentence2", "score"])
        for part in ("train", "dev")
    )
    pairs = pd.concat([train, dev])
    rows = {"train": np.arange(len(train)), "val": np.arange(len(train), len(pairs))}
    scores = pairs[["score"]].to_numpy(np.float32)
    return LabelledTexts(
        {name: pairs[name].tolist() for name in ("sentence1", "sentence2")},
        {part: scores[each] for part, each in rows.items()},
        rows,
        TargetInfo(kind="numbers", names=["score"], reason="each pair has a score"),
    )
