import shutil

import pytest

from nnunet_axial import Predictor


@pytest.fixture
def case(trained, tmp_path):
    """A copy of one case's folder of the download."""
    return shutil.copytree(trained.download / trained.case_ids[0], tmp_path / "in" / trained.case_ids[0])


@pytest.fixture
def model(trained, tmp_path):
    """A copy of the two trained folds."""
    return shutil.copytree(trained.aabts, tmp_path / "models" / trained.name / trained.aabts.name)


@pytest.fixture(scope="session")
def predictor(trained):
    return Predictor(trained.aabts, folds=[0], mirroring=False)
