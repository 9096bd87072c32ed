"""The kernels that CUDA has and the CPU lacks. As there, only their results take memory on the card."""

import contextlib
import functools

import torch

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL", "CUDA")


@contextlib.contextmanager
def unseen():
    """Neither autocast nor a script's modes reach into a kernel."""
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        yield


def on_host(function):
    """A kernel that runs `function` on the host's copies of its tensors."""

    def kernel(*given, **named):
        with unseen():
            devices = {each.device for each in given if torch.is_tensor(each)}
            if len(devices) > 1:
                raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
            results = function(*(each.cpu() if torch.is_tensor(each) else each for each in given), **named)
            if torch.is_tensor(results):
                return results.to(*devices)
            return tuple(None if each is None else each.to(*devices) for each in results)

    return kernel


def product(a, b, out_dtype):
    return a.to(out_dtype) @ b.to(out_dtype)


def added_product(bias, a, b, out_dtype, *, beta=1, alpha=1):
    return alpha * product(a, b, out_dtype) + (beta * bias if beta else 0)


def widening(function):
    """A kernel for a product with an `out_dtype`."""

    def kernel(*given, out=None, **scales):
        *_, matrix, out_dtype = given
        old = torch.cuda.get_device_capability(matrix.device) < (8, 0)
        if old and (matrix.dtype, out_dtype) == (torch.bfloat16, torch.float32):
            raise RuntimeError(
                "gemm input type at::BFloat16 and output type float is only supported for CUDA devices with compute "
                "capability 8.0 or higher"
            )
        result = on_host(function)(*given, **scales)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return kernel


def softmax(op, x, dim, half_to_float):
    return op(x.float() if half_to_float else x, dim, False)


def softmax_backward(op, grad, y, dim, dtype):
    return op(grad, y, dim, y.dtype).to(dtype)


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    enter, forget, new, leave = enter.sigmoid(), forget.sigmoid(), new.tanh(), leave.sigmoid()
    cell = forget * cell + enter * new
    return leave * cell.tanh(), cell, torch.cat([enter, forget, new, leave], 1)


def lstm_cell_backward(grad_hidden, grad_cell, before, after, workspace, has_bias):
    if grad_hidden is None and grad_cell is None:
        return None, None, None
    grad_hidden, grad_cell = (torch.zeros_like(after) if each is None else each for each in (grad_hidden, grad_cell))
    enter, forget, new, leave = workspace.chunk(4, 1)
    grad_cell = grad_cell + aten.tanh_backward(grad_hidden * leave, after.tanh())
    parts = [
        aten.sigmoid_backward(grad_cell * new, enter),
        aten.sigmoid_backward(grad_cell * before, forget),
        aten.tanh_backward(grad_cell * enter, new),
        aten.sigmoid_backward(grad_hidden * after.tanh(), leave),
    ]
    gates = torch.cat(parts, 1)
    return gates, grad_cell * forget, gates.sum(0) if has_bias else None


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (*own, own_new), (*carried, carried_new) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    reset, keep = ((one + other).sigmoid() for one, other in zip(own, carried, strict=True))
    new = (own_new + reset * carried_new).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, carried_new], 1)


def gru_cell_backward(grad, workspace, has_bias):
    reset, keep, new, hidden, carried_new = workspace.chunk(5, 1)
    grad_new = aten.tanh_backward(grad * (1 - keep), new)
    both = [aten.sigmoid_backward(grad_new * carried_new, reset), aten.sigmoid_backward(grad * (hidden - new), keep)]
    gates = torch.cat([*both, grad_new], 1), torch.cat([*both, grad_new * reset], 1)
    return *gates, grad * keep, *(each.sum(0) if has_bias else None for each in gates)


def install():
    for name, function in {"mm": product, "bmm": product, "addmm": added_product, "baddbmm": added_product}.items():
        library.impl(f"{name}.dtype", widening(function))
        library.impl(f"{name}.dtype_out", widening(function))
    for name in ("_softmax", "_log_softmax"):
        backward = f"{name}_backward_data"
        library.impl(name, on_host(functools.partial(softmax, getattr(aten, name))))
        library.impl(backward, on_host(functools.partial(softmax_backward, getattr(aten, backward))))
    library.impl("_thnn_fused_lstm_cell", on_host(lstm_cell))
    library.impl("_thnn_fused_lstm_cell_backward_impl", on_host(lstm_cell_backward))
    library.impl("_thnn_fused_gru_cell", on_host(gru_cell))
    library.impl("_thnn_fused_gru_cell_backward", on_host(gru_cell_backward))
    library.impl("record_stream", lambda tensor, stream: None)
