"""A network with hand-written gradients, on NumPy or CuPy, that never imports torch.

mpiexec -n N python examples/numpy_mlp.py
"""

import importlib

import numpy as np

import dpar

SAMPLES, BATCH_SIZE, WIDTH, STEPS, LEARNING_RATE = 2020, 101, 32, 600, 0.1

comm = dpar.create_communicator()
xp = importlib.import_module("numpy" if comm.device == "cpu" else "cupy")

# One seed gives every rank the same data and the same first weights.
generator = np.random.default_rng(0)
inputs = xp.asarray(generator.uniform(-2, 2, (SAMPLES, 2)))
targets = xp.sin(inputs[:, :1]) * xp.cos(inputs[:, 1:])
w1, b1 = xp.asarray(generator.normal(0, 0.7, (2, WIDTH))), xp.zeros(WIDTH)
w2, b2 = xp.asarray(generator.normal(0, 0.1, (WIDTH, 1))), xp.zeros(1)
weights = [w1, b1, w2, b2]

for step in range(STEPS):
    start = step * BATCH_SIZE % SAMPLES
    mine = slice(start + comm.rank, start + BATCH_SIZE, comm.size)
    x, y = inputs[mine], targets[mine]
    hidden = xp.tanh(x @ w1 + b1)
    # Shares differ in size, so divide by their average: every sample then weighs the same.
    d_output = 2 * (hidden @ w2 + b2 - y) / (BATCH_SIZE / comm.size)
    d_hidden = d_output @ w2.T * (1 - hidden**2)
    gradients = [x.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_output, d_output.sum(0)]
    comm.mean_gradients(gradients)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight -= LEARNING_RATE * gradient

error = float(((xp.tanh(inputs @ w1 + b1) @ w2 + b2 - targets) ** 2).mean())
if comm.rank == 0:
    print(f"mean squared error {error:.5f}, of a variance of {float(targets.var()):.5f}")
