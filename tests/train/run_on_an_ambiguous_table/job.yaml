model: {name: mlp, width: 2, depth: 1}
data: {name: csv, path: t.csv, normalize: true, validation_fraction: 0.2}
batch_size: 8
epochs: 1
optimizer: {name: SGD, lr: 0.1}
dtype: float64
output: run
checkpoint: {keep: 1}
report: {curves: false, tensorboard: false}
