"""The model that config.yaml names. Its data and its loss are those of the full fine-tune."""

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM


def model(name_or_path: str, rank: int) -> nn.Module:
    base = AutoModelForCausalLM.from_pretrained(name_or_path, use_safetensors=True, use_cache=False)
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    return get_peft_model(base, lora)
