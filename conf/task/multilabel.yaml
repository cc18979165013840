# Any number of labels for each sample.
_target_: runner.tasks.multilabel.Multilabel
