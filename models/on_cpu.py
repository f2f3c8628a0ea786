"""What makes embedding and searching quick on a CPU: a few images at a time, and oneDNN for all products.

PyTorch gives matrix products and small convolutions to MKL, which on AMD's CPUs is half as fast.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Once glibc has freed a block of this size, it keeps up to twice as much for reuse. Otherwise it would give the
# activations' memory back to the system after each few images, and fault it in again for the next.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def images_at_once(height: int, width: int) -> int:
    """With more, the activations leave the cache. With fewer, the time goes into reading the weights."""
    return 2 * max(2, torch.get_num_threads()) * max(1, 112 * 112 // (height * width))


def matrix_product(rows: Tensor, features: Tensor) -> Tensor:
    """[n, D] and [B, D] -> [n, B]. On a CPU it is a convolution, which goes to oneDNN."""
    if rows.is_cuda or not (len(rows) and len(features)):
        return torch.mm(rows, features.T)
    image = rows[None, None].permute(0, 3, 1, 2)  # [1, D, 1, n] in channels-last, with no copy
    # The stride changes nothing on one line of pixels, but without it torch picks MKL when there is one thread.
    return F.conv2d(image, features[:, :, None, None], stride=(2, 1))[0, :, 0].T


class OneDnn(TorchFunctionMode):
    """Inside the block, all linear layers and convolutions go to oneDNN."""

    def __torch_function__(self, function: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        if function in (F.linear, F.conv2d) and not kwargs and _suits_onednn(*args[:3]):
            match args:
                case x, weight, bias if function is F.linear and weight.dim() == 2:
                    rows = F.linear(x.reshape(-1, x.shape[-1]).to_mkldnn(), weight, bias).to_dense()
                    return rows.view(*x.shape[:-1], -1)
                case x, weight, bias, (_, _) as stride, (_, _) as padding, (_, _) as dilation, groups if x.dim() == 4:
                    return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)
        return function(*args, **kwargs or {})


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """oneDNN would misread a bias that is strided or broadcast."""
    is_plain = x.dtype == torch.float32 and x.numel() > 0 and not torch.is_autocast_enabled("cpu")
    has_plain_bias = bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous())
    return is_plain and has_plain_bias and torch.backends.mkldnn.is_available()
