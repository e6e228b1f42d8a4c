# A character-level GPT, trained by steps on an endless stream.
#   mpiexec -n 2 python -m dpar.train examples/gpt/config.yaml data.path=my_text.txt
output: ../../runs/gpt
model: {name: "gpt.py:GPT", context: &context 64, width: 128, layers: 4, heads: 4}
data: {name: "gpt.py:data", context: *context}
loader: {stream: samples}
batch_size: 32
max_steps: 2000
eval_every_steps: 500
optimizer: {name: "gpt.py:adamw", lr: 3e-3, weight_decay: 0.1}
schedule: {name: cosine, warmup_steps: 100, final_factor: 0.1}
clip_grad_norm: 1.0
compile: true  # It needs a C++ compiler.
callbacks:
  - {name: "gpt.py:Sample", prompt: "The ", length: 150}
