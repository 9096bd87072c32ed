"""`generate()` in micro-batches, and calls that are merged, on two small cards, one of which is the script's."""

SCRIPT = """
import copy, torch, planner, transformers
from planner.cost import decoding
from planner.driver.dispatch import Dispatcher
from tests.support.parity import assert_same, grads, hand_plan, merging

decoding._GPU, decoding._LEAST_GAIN = decoding._FixedCost(0, 0), 1
runs, forwards = [], Dispatcher.forwards
Dispatcher.forwards = lambda self, run, *args, **kwargs: runs.append(run) or forwards(self, run, *args, **kwargs)

torch.manual_seed(0)
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, vocab_size=50)
config = transformers.LlamaConfig(**sizes, initializer_range=0.5, pad_token_id=0, eos_token_id=None)
model, ids = transformers.LlamaForCausalLM(config), torch.randint(3, 50, (4, 5))
cluster = {"devices": [{"name": f"w{i}", "device": f"cuda:{i}", "memory": "64MiB"} for i in (0, 1)]}
plan = merging(hand_plan(model, {"input_ids": ids[:1], "labels": ids[:1]}, cluster, [["w0"], ["w1"]]))

def loop(model, ids):
    losses = [None] * len(ids)
    for at, row in enumerate(ids.split(1)):
        losses[at] = model(input_ids=row, labels=row).loss
        losses[at].backward()
    found, mask = grads(model), torch.ones_like(ids)
    mask[1:, 0] = 0
    torch.manual_seed(1)
    ways = [{}, {"do_sample": True}, {"num_beams": 3}]
    texts = [model.eval().generate(input_ids=ids, attention_mask=mask, max_new_tokens=6, **way) for way in ways]
    return [loss.item() for loss in losses], found, texts

expected = loop(copy.deepcopy(model).cuda(), ids.cuda())
with planner.parallelize(model.cuda(), torch.optim.SGD(model.parameters()), cluster, plan=plan):
    assert_same(loop(model, ids.cuda()), expected, 1e-3)
assert [len(run.seeds) for run in runs[:2]] == [2, 2] and all(run.microbatches > 1 for run in runs[2:])
"""


def test_tokens_and_gradients_are_those_of_plain_transformers(python_on):
    python_on("8.6:96,8.9:96", "-c", SCRIPT)
