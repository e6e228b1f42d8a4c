# Fashion-MNIST (Zalando Research, MIT licence). The path is that of Debian's dataset-fashion-mnist
# package; pass data.path=FOLDER if the four IDX files are elsewhere.
seed: 0
output: ../runs/fashion_mnist
data: {name: idx, path: /usr/share/datasets/fashion-mnist}
model: {name: cnn, dropout: 0.2}
batch_size: 128
epochs: 4
optimizer: {name: AdamW, lr: 3e-3, fused: true}
schedule: {name: one_cycle}
