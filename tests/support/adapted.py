"""Tiny transformers models with peft's LoRA, as a user would bring them: a bf16 base and fp32 adapters."""

import peft
import torch
import transformers
from torch import nn


def _llama(vocabulary):
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_dropout=0.1,
    )
    return transformers.LlamaForCausalLM(config), {"target_modules": ["q_proj", "v_proj", "down_proj"]}


def _gpt2(vocabulary):
    config = transformers.GPT2Config(
        vocab_size=vocabulary, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config), {"target_modules": ["c_attn"], "fan_in_fan_out": True}


class Adapted(nn.Module):
    """With `use_cache`, which is transformers' default, each layer adds its keys to one of its arguments."""

    def __init__(self, family, use_cache, num_classes=64, dtype="bfloat16"):
        super().__init__()
        base, targets = {"llama": _llama, "gpt2": _gpt2}[family](num_classes)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, init_lora_weights=False, **targets)
        self.model, self.use_cache = peft.get_peft_model(base.to(getattr(torch, dtype)), lora), use_cache

    def forward(self, tokens):
        # Each row packs samples of 16 tokens.
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens) % 16
        return self.model(input_ids=tokens, position_ids=positions, use_cache=self.use_cache).logits.float()
