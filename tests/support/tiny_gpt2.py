"""A stand-in for a pretrained language model, with its tokenizer and a text."""

import torch

WORDS = ["one", "two", "three", "four", "five", "six"]
PARAGRAPHS = [[WORDS[(n + i) % 6] for i in range(2 + n * 5 % 11)] for n in range(50)]


def tiny_gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, **options}
    return GPT2LMHeadModel(GPT2Config(vocab_size=6, bos_token_id=0, eos_token_id=0, **sizes))


def write_model_and_text(folder, **options):
    """As `tiny` and `text.txt`."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "tiny")
    tiny_gpt2(**options).save_pretrained(folder / "tiny")
    (folder / "text.txt").write_text("\r\n\r\n".join(map(" ".join, PARAGRAPHS)), "utf-8-sig")
