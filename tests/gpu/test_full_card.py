"""Calls that run in the script's own process, while a worker has its card."""

SCRIPT = """
import copy, torch, planner
from torch import nn
from torch.func import functional_call, grad, vmap
from tests.support.parity import assert_same

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 8)

    def forward(self, x):
        hidden = self.a(x) + torch.arange(64, device=x.device) / 64
        return self.c(self.b(hidden.tanh()).tanh())

def loop(model, fill):
    optimizer, norms = torch.optim.SGD(model.parameters(), lr=0.1), []
    mask = torch.arange(64, device="cuda") % 2
    model.b.bias.register_hook(lambda gradient: gradient * mask)
    for step in range(3):
        optimizer.zero_grad()
        x = torch.randn(2048, 8, generator=torch.Generator().manual_seed(step)).cuda().requires_grad_()
        out = model(x)
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        (out.square().mean() + slope.square().mean()).backward()
        optimizer.step()
        if not step:
            model.a.weight.register_hook(lambda gradient: norms.append(gradient.norm().item()))
            loss = lambda own, row: functional_call(model, own, (row,)).sum()
            each = vmap(grad(loss), (None, 0))({n: p.detach() for n, p in model.named_parameters()}, x[:2].detach())
            each = {name: value.cpu() for name, value in each.items()}
            ballast = fill()
    assert out.is_cuda and slope.is_cuda
    return norms, each, {name: value.cpu().clone() for name, value in model.state_dict().items()}

def leave_little():  # The activations of a call take 0.5 MiB each.
    torch.cuda.empty_cache()
    return torch.empty(torch.cuda.mem_get_info()[0] - 3 * 2**19, dtype=torch.uint8, device="cuda")

model = Net().cuda()
expected = loop(copy.deepcopy(model), lambda: None)
with planner.parallelize(model, cluster={"devices": [{"name": "w0", "device": "cuda:0"}]}):
    assert_same(loop(model, leave_little), expected, 1e-5)
"""


def test_a_gradient_penalty_and_hooks_beside_a_worker_on_a_full_card(python_on):
    python_on("8.6:1024", "-c", SCRIPT)
