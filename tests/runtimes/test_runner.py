import numpy as np
import pytest

from tumamba.runtimes.bundle.manifest import TensorSpec
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.runner import load_runner, validate_inputs


@pytest.fixture(scope="module")
def runner():
    return load_runner(threads=1)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], r"Received 0 inputs, expected 1 \(image\)"),
        ([np.zeros((3, 8, 8))], r"'image' has shape \(3, 8, 8\), expected \(1, 3, 224, 224\)"),
        (["photo.jpg"], "'image' has dtype <U9, expected float32"),
    ],
)
def test_invalid_inputs(runner, inputs, message):
    with pytest.raises(TumambaError, match=message):
        runner(*inputs)


def test_inputs_are_cast_and_may_be_strided(runner):
    pixels = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(runner(pixels)[0], runner(pixels.astype(np.float32, order="C"))[0])


def test_dynamic_axes_and_integer_inputs():
    specs = [TensorSpec(name="tokens", shape=(1, 4), dtype="int64", dynamic_axes=[1])]
    assert validate_inputs(specs, [np.ones((1, 9), np.int32)])[0].dtype == np.int64
    for shape in [(2, 4), (1, 0)]:
        with pytest.raises(TumambaError, match=r"expected \(1, any\)"):
            validate_inputs(specs, [np.ones(shape, np.int64)])
    with pytest.raises(TumambaError, match="has dtype float64, expected int64"):
        validate_inputs(specs, [np.ones((1, 4))])
