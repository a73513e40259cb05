"""The function mode, which sees each call of PyTorch's as the module makes it, above autograd."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from npujax.torch._private import tracing
from npujax.torch._private.operators import tree_leaves, tree_map_only
from npujax.torch._to_jax import ascend, errors, numbers, subscripts
from npujax.torch._to_jax.errors import RefusalError
from npujax.torch._to_jax.history import History, PlainAutogradError, name_of
from npujax.torch._to_jax.kernels import Kernels
from npujax.torch._to_jax.recorder import Recorder

_READERS = Tensor.numpy, Tensor.__array__


class Functions(TorchFunctionMode):
    """`twins` has the traced tensor for each of the module's own, by the latter's `id`."""

    def __init__(
        self,
        recorder: Recorder,
        history: History,
        twins: Mapping[int, Tensor],
        kernels: Kernels | None,
    ) -> None:
        super().__init__()
        self.is_forward, self.may_need_npu = True, False
        self._recorder, self._history = recorder, history
        self._twins, self._kernels = twins, kernels
        self._refusal: Exception | None = None
        self._own: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys(_READERS, self._read),
            **dict.fromkeys([torch.tensor, torch.as_tensor], self._tensor),
            Tensor.tolist: lambda f, x: x.tolist() if tracing.is_fake(x) else NotImplemented,
            Tensor.new_tensor: self._new_tensor,
            **dict.fromkeys([torch.autograd.grad, torch.autograd.backward], self._differentiate),
            Tensor.backward: self._differentiate,
            Tensor.__getitem__: lambda f, *args: subscripts.get_item(*args),
            Tensor.__setitem__: lambda f, *args: subscripts.set_item(*args),
            Tensor.__deepcopy__: lambda f, x, memo: (
                x.detach().clone().requires_grad_(x.requires_grad)
            ),
            **dict.fromkeys([F.embedding, F.embedding_bag], self._with_dense_gradient),
            **dict.fromkeys([torch.tensor_split, Tensor.tensor_split], self._split_at),
            F.one_hot: self._one_hot,
            F.multi_head_attention_forward: self._see_into,
            F.scaled_dot_product_attention: self._plain_attention,
        }

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(f, args, kwargs or {})
        except (RefusalError, *tracing.NEEDS_A_VALUE, tracing.NEEDS_A_SHAPE) as error:
            self._refusal = error
            raise

    def require_no_refusal(self) -> None:
        """A module that caught one has taken a branch that it would not take with real tensors."""
        if self._refusal:
            raise self._refusal

    def _call(self, f: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(map(self._has_a_real_tensor, (*args, *kwargs.values()))):
            args, kwargs = tree_map_only(Tensor, self._twin_of, (args, kwargs))
        if self.may_need_npu:
            ascend.require_no_npu(f, args, kwargs)
        name = name_of(f)
        self._history.before(name, args)
        has_kernels = self._kernels and not tracing.is_under_torch_func()
        kernel = self._kernels.for_call(f, name) if self._kernels and has_kernels else None
        result = kernel(*args, **kwargs) if kernel else NotImplemented
        if result is NotImplemented and f in self._own:
            result = self._own[f](f, *args, **kwargs)
        if result is NotImplemented and ascend.is_given_traced_numbers(f, args, kwargs):
            result = ascend.call_with_tensors(f, args, kwargs)
        if result is NotImplemented:
            result = f(*args, **kwargs)
            self._history.add(name, args, kwargs, result)
        return result

    def _has_a_real_tensor(self, argument: Any) -> bool:
        items = argument if type(argument) in (list, tuple) else [argument]
        return any(isinstance(x, Tensor) and not isinstance(x, tracing.FakeTensor) for x in items)

    def _twin_of(self, tensor: Tensor) -> Tensor:
        """A closure may hold a parameter itself. No gradient may reach any other real tensor."""
        if isinstance(tensor, tracing.FakeTensor):
            return tensor
        if id(tensor) in self._twins:
            return self._twins[id(tensor)]
        return tensor.detach() if tensor.requires_grad else tensor

    def _read(self, f: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        with self._recorder.paused():
            if not self._recorder.tape.is_constant(tensor):
                raise RefusalError(errors.NEEDS_A_VALUE)
            real = self._recorder.tape.as_real(self._recorder.tape.as_fake(tensor))
        with tracing.on_real_tensors():
            return f(real, *args, **kwargs)

    def _tensor(self, f: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        is_traced = any(isinstance(x, (Tensor, *numbers.TRACED)) for x in tree_leaves(data))
        if isinstance(data, Tensor) or args or not is_traced:
            return NotImplemented
        return tracing.tensor_of_traced_numbers(data, **kwargs)

    def _new_tensor(self, f: Any, like: Tensor, data: Any, **kwargs: Any) -> Any:
        return self._tensor(f, data, **{"dtype": like.dtype, "device": like.device, **kwargs})

    def _differentiate(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        if self._kernels and (self.is_forward or kwargs.get("create_graph")):
            raise PlainAutogradError
        return self._see_into(f, *args, **kwargs) if f is not Tensor.backward else NotImplemented

    def _see_into(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        with self:
            return tracing.seen_into(f)(*args, **kwargs)

    def _with_dense_gradient(self, f: Any, *args: Any, **kwargs: Any) -> Tensor:
        return f(*args, **kwargs | {"sparse": False})

    def _split_at(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch would read the memory of a tensor of places."""
        x, *others = args
        others = [other.tolist() if isinstance(other, Tensor) else other for other in others]
        return f(x, *others, **kwargs)

    def _one_hot(self, f: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
        """PyTorch checks the classes of a real tensor alone."""
        if num_classes >= 0:
            tracing.assert_all((tensor >= 0) & (tensor < num_classes))
        return f(tensor, num_classes)

    def _plain_attention(self, f: Any, *args: Any, **kwargs: Any) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            return f(*args, **kwargs)
