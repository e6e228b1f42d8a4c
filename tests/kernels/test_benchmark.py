import math

import pytest

from benchmarks import gpu_kernels


@pytest.mark.parametrize(
    ("shapes", "tensors", "parameters"),
    [(gpu_kernels.resnet50_shapes, 161, 25_557_032), (gpu_kernels.gpt2_shapes, 148, 124_439_808)],
)
def test_shapes_add_up_to_the_published_models(shapes, tensors, parameters):
    assert len(shapes()) == tensors
    assert sum(map(math.prod, shapes())) == parameters
