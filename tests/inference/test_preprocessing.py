import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_axial.inference.preprocessing import preprocess
from nnunet_axial.inference.resampling import FastConfiguration
from tests.tiny import make_plans


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # nnU-Net takes the mean of an empty mask
@given(
    st.lists(st.integers(1, 12), min_size=3, max_size=3),
    st.permutations([0, 1, 2]),
    st.sampled_from([0, 0.2, 0.7, 1]),
    st.sampled_from([[1, 1, 1], [1.5, 0.75, 1.25]]),
    st.sampled_from(["2d", "3d_fullres"]),
)
def test_preprocessing_equals_nnunets(shape, transpose, filled, spacing, name):
    random = np.random.default_rng(0)
    scan = (1 + random.random((2, *shape), np.float32)) * (random.random(shape) < filled)  # with holes
    scan = np.pad(scan, [(0, 0), (2, 0), (0, 0), (1, 3)])
    plans = PlansManager(make_plans("", channels=2) | {"transpose_forward": transpose})
    stock = plans.get_configuration(name)
    run_stock = DefaultPreprocessor(verbose=False).run_case_npy
    expected, _, recorded = run_stock(scan, None, {"spacing": spacing}, plans, stock, {})
    found, properties = preprocess(scan, spacing, plans, FastConfiguration(stock.configuration))
    assert properties == recorded
    np.testing.assert_allclose(found, expected, atol=1e-4)
