# A workload: LoRA on SmolLM2-135M, which it downloads, to tell spam. Needs the extra `hf`.
model: hf
dataset: sms_spam
adapter: lora
model.repo: HuggingFaceTB/SmolLM2-135M
dataset.context: 128
batch: 16
