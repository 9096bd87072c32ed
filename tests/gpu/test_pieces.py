"""A call in pieces, on cards that are each too small for the model, while the script's own is full."""

SCRIPT = """
import copy, random, torch, planner
from torch import nn
from torch.nn import functional as F
from tests.support.parity import assert_same

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda: nn.Sequential(nn.Linear(32, 2**14), nn.Tanh(), nn.Linear(2**14, 32))
        self.embedding, self.head = nn.Embedding(2**14, 32), nn.Linear(32, 2**14)
        self.blocks = nn.ModuleList(block() for _ in range(6))

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = x + block(x) if random.random() > 0.1 else x
        logits = self.head(x)[:, :-1].float()
        return F.cross_entropy(logits.reshape(-1, 2**14), ids[:, 1:].reshape(-1))

def loop(model, device, fill):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
    random.seed(0)
    for step in range(3):
        ids = torch.randint(2**14, (8, 12), generator=torch.Generator().manual_seed(step)).to(device)
        (loss := model(ids)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        ballast = ballast if step else fill()
    return losses, {name: value.cpu().clone() for name, value in model.state_dict().items()}

def leave_little():  # The logits take 6 MiB.
    torch.cuda.empty_cache()
    return torch.empty(torch.cuda.mem_get_info()[0] - 2**21, dtype=torch.uint8, device="cuda")

torch.manual_seed(0)
model = Net()
expected = loop(copy.deepcopy(model), "cpu", lambda: None)
devices = [{"name": f"w{i}", "device": f"cuda:{i}", "memory": "72MiB"} for i in (1, 2)]
with planner.parallelize(model, cluster={"devices": devices}, offload=False, time_limit=3) as pipe:
    assert_same(loop(model.cuda(), "cuda", leave_little), expected, 1e-4)
    assert len(pipe.plan.devices) == 2 and pipe.plan.profile.mode == "outputs"
"""


def test_a_loss_in_an_opened_forward_on_a_full_card(python_on):
    python_on("8.6:1024,8.6:1024,8.6:1024", "-c", SCRIPT)
