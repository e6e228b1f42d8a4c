# scikit-learn's 8x8 digits, which need no download. `make train` runs this on two ranks.
seed: 0
output: ../runs/digits
device: cpu
data: {name: digits}
model: {name: cnn}
batch_size: 64
epochs: 12
optimizer: {name: AdamW, lr: 3e-3}
schedule: {name: one_cycle}
