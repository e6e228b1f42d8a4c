# Fine-tunes a language model on a text file. It needs `pip install transformers`.
#   mpiexec -n 2 python -m dpar.train examples/finetune/config.yaml data.path=my_text.txt
output: ../../runs/finetune
model: {name: "language_model.py:model", name_or_path: &pretrained distilbert/distilgpt2}
data: {name: "language_model.py:data", name_or_path: *pretrained, max_tokens: 128}
loss: "language_model.py:token_loss"
batch_size: 8
epochs: 2
optimizer: {name: AdamW, lr: 1e-4}
schedule: {name: linear, warmup_steps: 2}
clip_grad_norm: 1.0
checkpoint: {keep: 1}
