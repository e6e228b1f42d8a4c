# An image classifier for rare classes, with augmentation, a balanced sampler and averaged weights.
# It needs `pip install torchmetrics` and Fashion-MNIST (Zalando Research, MIT licence). The path is
# that of Debian's dataset-fashion-mnist package.
#   mpiexec -n 2 python -m dpar.train examples/images/config.yaml
output: ../../runs/images
model: {name: cnn, dropout: 0.2}
data: {name: "clothes.py:data", path: /usr/share/datasets/fashion-mnist, imbalance: 50}
inputs: "clothes.py:photos"
loader: {sampler: balanced}
batch_size: 128
epochs: 12
loss: {name: cross_entropy, label_smoothing: 0.1}
metrics:
  accuracy: accuracy
  f1: {name: "torchmetrics.classification:MulticlassF1Score", num_classes: 10}
best: {metric: val_f1}
optimizer: {name: AdamW, lr: 3e-3, weight_decay: 0.05}
schedule: {name: constant, warmup_steps: 100}
ema: {decay: 0.99}
