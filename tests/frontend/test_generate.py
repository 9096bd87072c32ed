"""`generate()`, with the key-value cache on the workers."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers

import planner
from planner.cost import decoding
from planner.driver.dispatch import Dispatcher
from planner.driver.residents import Residents
from planner.driver.session import Session
from planner.frontend.tensors.resident import ResidentTensors, is_resident
from planner.protocol.job_messages import SelectOnDevice
from tests.support import zoo
from tests.support.parity import assert_same, compare
from tests.support.tiny import counted_captures

pytestmark = pytest.mark.usefixtures("workers")
TOKENS = {"vocab_size": zoo.VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DECODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, **TOKENS}
WAYS = [{}, {"do_sample": True}, {"num_beams": 3}]


def build(name, config, **sizes):
    torch.manual_seed(0)
    return zoo.hf(name, config, **sizes)().double().eval()


def gpt2():
    return build("GPT2LMHeadModel", "GPT2Config", n_embd=16, n_layer=2, n_head=2, initializer_range=0.5, **TOKENS)


def generate(model, rows=2, length=4, tokens=8, **options):
    ids = torch.randint(3, zoo.VOCAB, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1:, 0] = 0
    output = model.generate(
        input_ids=ids,
        attention_mask=mask,
        max_new_tokens=tokens,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return output.sequences, output.logits


def same_tokens(model, loop, cluster, **options):
    """Returns the number of captures, and that of the cached tensors that were fetched."""
    reads = mock.patch.object(Residents, "read", autospec=True, side_effect=Residents.read)
    with counted_captures() as capture, reads as read:
        _, notes = compare(model, loop, cluster(2), tolerance=1e-6, stages=2, **options)
    assert notes == []
    return capture.call_count, read.call_count


def test_greedy_sampling_and_beams_leave_the_cache_on_the_workers(cluster):
    def loop(model, _):
        return [generate(model, length=length, **way) for length in (4, 6) for way in WAYS]

    captured, fetched = same_tokens(gpt2(), loop, cluster)
    assert captured <= 3 and fetched == 4  # Once, to compare the capture with the model.


def test_the_layers_of_a_deep_cache_are_captured_as_alike(cluster):
    model = build("LlamaForCausalLM", "LlamaConfig", **DECODER | {"num_hidden_layers": 4, "num_key_value_heads": 1})
    assert same_tokens(model, lambda model, _: [generate(model, length=n, tokens=4) for n in (4, 6)], cluster)[0] <= 3


@pytest.fixture
def splitting(monkeypatch):
    """As if these small models had no fixed costs. Gives a list that gains the micro-batches of each call."""
    monkeypatch.setattr(decoding, "_CPU", free := decoding._FixedCost(0, 0))
    monkeypatch.setattr(decoding, "_GPU", free)
    monkeypatch.setattr(decoding, "_LEAST_GAIN", 1)
    counts, forwards = [], Dispatcher.forwards

    def noting(self, run, *args, **kwargs):
        counts.append(run.microbatches)
        return forwards(self, run, *args, **kwargs)

    monkeypatch.setattr(Dispatcher, "forwards", noting)
    return counts


def test_rows_and_beams_pass_the_stages_in_microbatches_and_a_token_takes_one_round_trip(splitting, cluster):
    def loop(model, _):
        found = [generate(model, rows=3, **way) for way in WAYS]
        with mock.patch.object(Session, "_encode", autospec=True, side_effect=Session._encode) as sent:
            found.append(generate(model, rows=5, tokens=6, num_beams=2))
        requests.extend((device, body) for (_, device, _, body), _ in sent.call_args_list)
        return found

    requests = []
    assert same_tokens(gpt2(), loop, cluster)[1] == 4
    assert len(splitting) == 3 * 8 + 6 and min(splitting) > 1
    assert sorted(device for device, _ in requests) == ["w0"] * 6 + ["w1"] * 6
    assert all(sum(isinstance(each, SelectOnDevice) for _, each in body.commands) <= 1 for _, body in requests)


def test_ctrl_c_while_a_token_is_computed_leaves_the_cache_usable(cluster):
    def loop(model, _):
        with torch.no_grad():
            cache = model(torch.arange(8).view(2, 4), cache=transformers.DynamicCache(config=model.config)).cache
            model(torch.tensor([[3], [4]]), cache=cache)
            if is_resident(cache.layers[0].keys):
                interrupt = mock.patch.object(ResidentTensors, "stand_in", side_effect=KeyboardInterrupt)
                with interrupt, pytest.raises(KeyboardInterrupt):
                    model(torch.tensor([[5], [6]]), cache=cache)
                interrupted.append(True)
            return model(torch.tensor([[7], [8]]), cache=cache).logits

    interrupted = []
    same_tokens(gpt2(), loop, cluster)
    assert interrupted


def test_only_many_rows_of_a_large_model_repay_a_split(chain_plan):
    def count(rows, weights=10**8, on_gpus=False):
        return decoding.microbatches(chain_plan, rows, rows, operators=500, weights=weights, on_gpus=on_gpus)

    assert count(4) == count(64, weights=10**5) == count(64, on_gpus=True) == 1 < count(64) < count(512)


def test_an_encoder_and_its_decoder_are_planned_together(splitting, cluster):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = build("T5ForConditionalGeneration", "T5Config", **sizes, **TOKENS)

    def loop(model, optimizer):
        before = [generate(model, **way) for way in WAYS]
        model(**zoo.translation(4, 5)).loss.backward()
        optimizer.step()
        return before, generate(model)

    assert same_tokens(model, loop, cluster)[1] <= 8


def test_a_sliding_window_through_peft(cluster):
    base = build("MistralForCausalLM", "MistralConfig", sliding_window=8, num_key_value_heads=1, **DECODER)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)).double()
    assert same_tokens(model.eval(), lambda model, _: generate(model, rows=1, tokens=16), cluster)[0] <= 5


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_a_worker_that_dies_in_the_middle_costs_no_token(options, cluster, workers, request):
    if options:
        request.getfixturevalue("splitting")
    model = gpt2()
    expected = generate(copy.deepcopy(model), **options)

    def kill(ids, scores):
        if ids.shape[1] == 8:
            workers[int(pipe.plan.stages[-1].devices[0][1:])].kill()
        return scores

    with (
        planner.parallelize(model, None, cluster(2), stages=2, timeout=2) as pipe,
        pytest.warns(planner.PlannerWarning, match="No work was lost"),
    ):
        assert_same(generate(model, logits_processor=[kill], **options), expected, 1e-6)


def test_a_cache_can_be_read_copied_and_used_after_the_pipeline_is_closed(cluster):
    def prefill(model):
        return model(torch.arange(8).view(2, 4), cache=transformers.DynamicCache(config=model.config)).cache

    def decode(model, cache):
        return model(torch.tensor([[3], [4]]), cache=cache).logits

    model, plain = gpt2(), gpt2()
    with torch.no_grad():
        with planner.parallelize(model, None, cluster(2), stages=2):
            cache = prefill(model)
            assert_same(decode(model, copy.deepcopy(prefill(model))), decode(plain, prefill(plain)))
        assert type(cache.layers[0].keys) is torch.Tensor
        assert_same(decode(model, cache), decode(plain, prefill(plain)))


def test_a_cache_that_cannot_be_made_again_says_so(cluster):
    model = gpt2()
    with torch.no_grad(), planner.parallelize(model, None, cluster(2), stages=2) as pipe:
        cache = model(torch.arange(8).view(2, 4), cache=transformers.DynamicCache(config=model.config)).cache
        model.lm_head.weight.mul_(2)
        pipe.replan()
        with pytest.raises(planner.ConfigError, match="empty cache"):
            cache.layers[0].keys.sum()
