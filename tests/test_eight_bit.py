import numpy as np
import pytest

from faceage_jax.stored import eight_bit


@pytest.mark.parametrize("shape", [(300, 100), (3, 3, 40, 100)])
def test_each_output_channel_is_within_half_a_step(shape):
    random = np.random.default_rng(0)
    kernel = (random.standard_normal(shape) * 10.0 ** random.uniform(-6, 2, 100)).astype(np.float32)
    kernel[..., 0] = 0
    arrays = {"kernel": kernel, "leaves": kernel.reshape(-1, 100)[:5], "bias": kernel.ravel()}
    stored = eight_bit.packed(arrays)
    restored = eight_bit.unpacked(stored)

    assert (stored["kernel"].dtype, restored["kernel"].dtype, restored.keys()) == ("int8", "float32", arrays.keys())
    errors, peaks = (np.abs(own).reshape(-1, 100).max(0) for own in (restored["kernel"] - kernel, kernel))
    assert (errors <= peaks / 253).all()
    assert all(restored[name] is arrays[name] for name in ("leaves", "bias"))
    np.testing.assert_array_equal(eight_bit.packed(restored)["kernel"], stored["kernel"])
