"""The kernels that CUDA has and the CPU lacks."""

import torch

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL", "CUDA")


def product(a, b, out_dtype):
    if a.dtype == torch.bfloat16 and out_dtype == torch.float32 and torch.cuda.get_device_capability(a.device) < (8, 0):
        raise RuntimeError(
            "gemm input type at::BFloat16 and output type float is only supported for CUDA devices with compute "
            "capability 8.0 or higher"
        )
    return a.to(out_dtype) @ b.to(out_dtype)


def addmm(bias, a, b, out_dtype, *, beta=1, alpha=1):
    return beta * bias + alpha * product(a, b, out_dtype)


def softmax(op):
    def run(x, dim, half_to_float):
        x = x.float() if half_to_float else x
        return op.out(x, dim, False, out=x.new_empty(0))

    return run


def softmax_backward(op, out):
    return lambda grad, y, dim, dtype: op.out(grad, y, dim, y.dtype, **{out: y.new_empty(0)}).to(dtype)


def install():
    library.impl("mm.dtype", product)
    library.impl("bmm.dtype", product)
    library.impl("addmm.dtype", addmm)
    library.impl("mm.dtype_out", lambda *given, out: out.copy_(product(*given)))
    library.impl("addmm.dtype_out", lambda *given, out, **scales: out.copy_(addmm(*given, **scales)))
    library.impl("_softmax", softmax(aten._softmax))
    library.impl("_log_softmax", softmax(aten._log_softmax))
    library.impl("_softmax_backward_data", softmax_backward(aten._softmax_backward_data, "grad_input"))
    library.impl("_log_softmax_backward_data", softmax_backward(aten._log_softmax_backward_data, "out"))
    library.impl("record_stream", lambda tensor, stream: None)
