"""A cache that a training call returns costs nothing until it is used, and is then the plain one."""

import copy

import torch
import transformers

from planner.frontend import output_cache
from planner.frontend.model_call import ModelCall
from tests.support.device import DEVICE
from tests.support.parity import compare, hand_plan


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).to(DEVICE, torch.float64)


def batch(seed):
    ids = torch.randint(16, (2, 5), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    return {"input_ids": ids, "labels": ids}


def contents(cache):
    return [(layer.keys + 0, layer.values + 0, layer.keys.requires_grad) for layer in cache.layers]


def test_a_cache_is_made_at_its_first_use_with_its_values_and_its_gradients(cluster, monkeypatch):
    monkeypatch.setattr(output_cache, "MANY_TENSORS", 4)
    futures, calls, plain = [], [], ModelCall._left_result
    monkeypatch.setattr(ModelCall, "_left_result", lambda *given: futures.append(given[2]) or plain(*given))

    def loop(model, optimizer):
        loss = model(**batch(0)).loss
        loss.backward()
        optimizer.step()
        calls.extend(node.call for node in nodes_of(loss))
        assert not futures and all(call.left() is None for call in calls), "a kept loss must not keep the batch"
        # No output is read until all calls are made, since the calls after a reading bring their caches back.
        early, late = model(**batch(1)), model(**batch(2))
        late.loss.backward()
        assert isinstance(late.past_key_values, transformers.DynamicCache) and not futures
        assert late.past_key_values is late["past_key_values"]
        with torch.no_grad():
            keys = early.past_key_values.layers[1].keys
        assert type(early.past_key_values) is transformers.DynamicCache
        seen = [torch.autograd.grad(keys.square().sum(), model.model.embed_tokens.weight, retain_graph=True)]
        (early.loss + keys.square().sum()).backward(retain_graph=True)
        early.loss.backward()
        optimizer.step()
        return seen, len(copy.copy(late.past_key_values)), contents(late.past_key_values)

    def nodes_of(loss):
        waiting = [loss.grad_fn]
        for step in waiting:
            waiting += [each for each, _ in step.next_functions if each]
        return [step.node for step in waiting if hasattr(step, "node")]

    plan = hand_plan(llama(), batch(0), cluster(), [["w0"], ["w1"]])
    compare(llama(), loop, cluster(), plan=plan, tolerance=1e-6)
    assert len(futures) == 8 and calls
