import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from dpar import InputError
from dpar.train.models import cnn, mlp, resnet

CASES = [
    (mlp, (), {}),
    (mlp, (5,), {"depth": 0}),
    (mlp, (1, 8, 8), {"batch_norm": True, "dropout": 0.1}),
    (cnn, (1, 8, 8), {}),
    (cnn, (8, 8), {}),
    (cnn, (3, 13, 10), {"channels": (4, 6), "width": 7}),
    (resnet, (1, 8, 8), {"depth": 8, "width": 4}),
    (resnet, (3, 9, 7), {"depth": 14, "width": 4}),
]


@pytest.mark.parametrize("samples", [0, 3])
@pytest.mark.parametrize(("build", "shape", "options"), CASES)
def test_every_parameter_gets_a_finite_gradient(build, shape, options, samples):
    torch.manual_seed(0)
    model = build(input_shape=shape, outputs=4, **options)
    output = model(torch.randn(samples, *shape))
    assert output.shape == (samples, 4)
    output.square().sum().backward()
    for parameter in model.parameters():
        assert parameter.grad.isfinite().all()
        assert parameter.grad.any() == (samples > 0)


@pytest.mark.parametrize("build", [mlp, cnn])
def test_saved_weights_give_the_same_output_in_plain_torch(build):
    torch.manual_seed(0)
    model = build(input_shape=(3, 8, 8), outputs=4, dropout=0.5).double().eval()
    layers = list(build(input_shape=(3, 8, 8), outputs=4))
    assert all(type(layer).__module__.startswith("torch.nn.") for layer in layers)
    plain = nn.Sequential(*layers).double().eval()
    plain.load_state_dict(load(save(model.state_dict())))
    images = torch.randn(2, 3, 8, 8, dtype=torch.float64)
    torch.testing.assert_close(plain(images), model(images), rtol=0, atol=1e-12)


@pytest.mark.parametrize("channels", [1, 3])
def test_convolutions_run_channels_last(channels):
    model = cnn(input_shape=(channels, 8, 8), outputs=2)
    outputs = []
    model[0].register_forward_hook(lambda layer, inputs, output: outputs.append(output))
    model(torch.zeros(2, channels, 8, 8))
    assert outputs[0].is_contiguous(memory_format=torch.channels_last)


def test_resnet_20_has_its_usual_size():
    model = resnet(input_shape=(3, 32, 32), outputs=10)
    assert sum(parameter.numel() for parameter in model.parameters()) == 272_474


@pytest.mark.parametrize(("build", "shape"), [(cnn, (64,)), (cnn, (28, 28, 3)), (resnet, (9,))])
def test_image_models_refuse_other_inputs(build, shape):
    with pytest.raises(InputError, match="channels, height, width"):
        build(input_shape=shape, outputs=2)
