# A LoRA fine-tune of a language model on a text file. It needs `pip install peft`.
#   mpiexec -n 2 python -m dpar.train examples/lora/config.yaml data.path=my_text.txt
output: ../../runs/lora
model: {name: "lora.py:model", name_or_path: &pretrained distilbert/distilgpt2, rank: 8}
data: {name: "../finetune/language_model.py:data", name_or_path: *pretrained, max_tokens: 128}
loss: "../finetune/language_model.py:token_loss"
batch_size: 8
max_steps: 60
optimizer: {name: AdamW, lr: 2e-3}
schedule: {name: linear, warmup_steps: 5}
clip_grad_norm: 1.0
export: trained
