"""Convolutional networks on one image or volume, whose kernels are short. The method is that of image_models.py."""

from image_models import main
from image_networks import SMALL_NETWORKS

if __name__ == "__main__":
    main(SMALL_NETWORKS)
