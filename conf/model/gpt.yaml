# A small GPT for text: use it with dataset=shakespeare or dataset=text.
_target_: runner.models.gpt.GPT
task: text
layers: 4
heads: 4
width: 128
dropout: 0.0
bias: false
