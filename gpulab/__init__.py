"""The kernels and passes of the gpulab course."""

from gpulab.kernels.topk import topk

__all__ = ["topk"]
