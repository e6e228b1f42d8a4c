"""The shapes of two well-known models' parameters, in order."""

Shape = tuple[int, ...]


def resnet50_shapes() -> list[Shape]:
    def conv_and_norm(outputs: int, inputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = conv_and_norm(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += conv_and_norm(width, inputs, 1)
            shapes += conv_and_norm(width, width, 3)
            shapes += conv_and_norm(4 * width, width, 1)
            if block == 0:
                shapes += conv_and_norm(4 * width, inputs, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def gpt2_shapes() -> list[Shape]:
    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    width = 768
    norm: list[Shape] = [(width,), (width,)]
    attention = norm + linear(width, 3 * width) + linear(width, width)
    mlp = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(50257, width), (1024, width), *(attention + mlp) * 12, *norm]
