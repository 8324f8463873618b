import io

import numpy as np
from matplotlib.image import imread
from nibabel.nifti1 import Nifti1Image

from nnunet_axial.brats.convention import KEYS
from nnunet_axial.data.nifti import Volume
from nnunet_axial.evaluation.overlays import save_overlay


def picture(scan, labels, affine):
    png = io.BytesIO()
    volume = Volume(scan, Nifti1Image(scan, affine).header, None, False).as_image()
    save_overlay(png, volume, labels, {"$a_b^$": np.zeros_like(labels)}, {2: KEYS["ED"]})
    png.seek(0)
    return imread(png)


def test_the_slice_shows_the_tumour_the_same_way_up_however_it_is_stored():
    scan, labels = np.ones((20, 20, 12), np.float32), np.zeros((20, 20, 12), np.uint8)
    labels[14:19, 14:19, 2] = 2  # right and front, in RAS
    ras = picture(scan, labels, np.eye(4))
    assert np.array_equal(ras, picture(scan, labels[::-1, ::-1], np.diag([-1, -1, 1, 1])))
    assert np.array_equal(ras, picture(scan.T, labels.T, np.eye(4)[:, [2, 1, 0, 3]]))

    height, width, _ = ras.shape
    rows, columns = np.nonzero(
        (ras[..., 1] - ras[..., 0] > 0.2)[: height * 4 // 5]
    )  # green, above the legend
    assert rows.max() < height / 2 and width / 3 < columns.min() < columns.max() < width / 2
