# What to train: see docs/config.md. The manifests set `output`, and mount the volume at /mnt/dpar.
seed: 0
data: {name: digits}
model: {name: cnn}
batch_size: 64
epochs: 12
optimizer: {name: AdamW, lr: 3e-3}
schedule: {name: one_cycle}
