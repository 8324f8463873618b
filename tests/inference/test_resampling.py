import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape

from nnunet_axial.inference.resampling import resample

shapes = st.lists(st.integers(1, 24), min_size=3, max_size=3)
spacings = st.permutations([1.0, 1.2, 5.0]) | st.just([1.0, 1.0, 1.5])


@given(shapes, shapes, spacings, st.sampled_from([1, 3]), st.sampled_from([0, 1]))
def test_resampling_equals_nnunets(shape, new_shape, spacing, order, order_z):
    data = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    arguments = (data, new_shape, spacing, [1, 1, 1])
    options = {"order": order, "order_z": order_z, "force_separate_z": None}
    expected = resample_data_or_seg_to_shape(*arguments, **options)
    np.testing.assert_allclose(resample(*arguments, **options), expected, atol=1e-5)
