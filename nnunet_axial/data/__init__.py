"""Cases, images, label schemes, folds and results folders, for any nnU-Net dataset."""
