# LoRA: the model is frozen, and a low-rank update to its layers is trained. Needs the extra `hf`.
rank: 8
alpha: 16      # the update is scaled by alpha / rank
dropout: 0.0
init_range: null # A starts uniform within plus or minus this; null: as in peft
targets: null  # such as [q_proj,v_proj]; null: every linear layer but the head
