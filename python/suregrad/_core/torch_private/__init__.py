"""Every use of PyTorch's private interfaces, so that an upgrade touches one place."""

from suregrad._core.torch_private.autograd import *  # noqa: F403
from suregrad._core.torch_private.binaries import *  # noqa: F403
from suregrad._core.torch_private.compiler import *  # noqa: F403
from suregrad._core.torch_private.devices import *  # noqa: F403
from suregrad._core.torch_private.dispatcher import *  # noqa: F403
from suregrad._core.torch_private.kernels import *  # noqa: F403
from suregrad._core.torch_private.mode_stack import *  # noqa: F403
from suregrad._core.torch_private.modules import *  # noqa: F403
from suregrad._core.torch_private.shapes import *  # noqa: F403
from suregrad._core.torch_private.tensors import *  # noqa: F403
