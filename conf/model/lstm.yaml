# An LSTM over sequences of (time, features), with a linear layer on its last state.
_target_: runner.models.recurrent.LSTM
width: 64
layers: 1
dropout: 0.0
