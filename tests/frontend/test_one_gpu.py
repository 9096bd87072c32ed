"""Scripts that were written for one GPU."""

import copy
import gc
import warnings
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import planner
from planner.capture.precision import precision_of_a_capture
from planner.driver.session import Session
from planner.frontend.api import target_to_estimate
from planner.frontend.moves import vacate_gpus
from planner.frontend.optimizers.state import place_steps
from planner.profiling.profiler import unmeasured
from planner.spec.profile import Timing
from tests.support import tiny
from tests.support.device import DEVICE, EMULATED, ON_A_CARD, needs_a_card
from tests.support.parity import adamw, assert_same, compare, hand_plan, sgd
from tests.support.tiny import CHAIN, Custom, numbers, words

pytestmark = pytest.mark.usefixtures("workers")


class Card:
    """The script's card, counted from the start of a test."""

    def __init__(self, patch):
        gc.collect()
        self._patch, self._before_bytes = patch, torch.cuda.memory_allocated()

    @property
    def used_bytes(self):
        return torch.cuda.memory_allocated() - self._before_bytes

    def limit(self, size_bytes):
        """Leave the script so much, as if workers had taken the rest."""
        allowed, total = self._before_bytes + size_bytes, torch.cuda.get_device_properties(0).total_memory
        torch.cuda.empty_cache()
        self._patch.setattr(torch.cuda, "mem_get_info", lambda _=0: (allowed - torch.cuda.memory_reserved(), total))
        if EMULATED:  # A real allocator's segments are larger than these models.
            torch.cuda.set_per_process_memory_fraction(allowed / total)


@pytest.fixture
def card(monkeypatch, pair):
    yield Card(monkeypatch)
    torch.cuda.set_per_process_memory_fraction(1.0)


def wide():
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.Tanh()))).double()


WEIGHT_BYTES = 3 * 257 * 256 * 8


def train(model, optimizer, device, rows=4):
    optimizer.zero_grad()
    output = model(numbers(rows, 256).to(device))
    assert output.device == torch.device(device)
    output.square().mean().backward()
    optimizer.step()


@pytest.fixture
def pair(cluster):
    """A model after two plain steps, and one with its optimizer and plan that has yet to take them."""
    plain, model = wide(), wide()
    optimizer = sgd(plain.parameters())
    for rows in (4, 1):
        train(plain, optimizer, "cpu", rows)
    plan = hand_plan(model, (numbers(4, 256).cpu(),), cluster(), CHAIN)
    return plain.state_dict(), (model, sgd(model.parameters())), {"cluster": cluster(), "plan": plan}


def on_cpu(model):
    return {name: value.cpu() for name, value in model.state_dict().items()}


@needs_a_card
def test_a_model_on_the_gpu_leaves_it_to_the_workers_and_comes_back(pair, card):
    expected, (model, optimizer), where = pair
    seen, open_session = [], Session.open

    def opening(*args, **kwargs):
        seen.append(card.used_bytes)
        return open_session(*args, **kwargs)

    model.cuda()
    assert card.used_bytes == WEIGHT_BYTES
    with mock.patch.object(Session, "open", opening), planner.parallelize(model, optimizer, **where):
        train(model, optimizer, DEVICE)
        assert model[0].weight.device == DEVICE and max(card.used_bytes, *seen) < WEIGHT_BYTES / 10
        card.limit(WEIGHT_BYTES // 2)  # A worker has taken the rest, and now comes a second capture.
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*not compared")
            train(model, optimizer, DEVICE, rows=1)
        card.limit(2**30)
    assert model[0].weight.device == DEVICE
    assert_same(on_cpu(model), expected)


@needs_a_card
def test_autocasts_cache_keeps_no_weight_on_the_gpu():
    model = wide().float()
    with torch.autocast("cuda"):
        model.cuda()(numbers(1, 256).float())
        assert len(vacate_gpus(model)) == 6


@needs_a_card
def test_a_fused_optimizers_steps_come_home_beside_its_parameters():
    optimizer = adamw([weight := nn.Parameter(torch.ones(2).cuda())], capturable=True)
    optimizer.state[weight] = {"step": torch.tensor(3.0)}
    place_steps(optimizer)
    assert optimizer.state[weight]["step"].is_cuda


@needs_a_card
def test_a_capture_on_a_gpu_is_checked_without_tf32():
    with precision_of_a_capture(DEVICE, None):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@needs_a_card
@pytest.mark.filterwarnings("ignore::planner.PlannerWarning")
def test_a_model_that_does_not_fit_the_gpu_is_moved_there_and_trains(pair, card):
    expected, (model, optimizer), where = pair
    card.limit(WEIGHT_BYTES // 2)
    with planner.parallelize(model, optimizer, **where):
        assert model.to("cuda") is model
        for rows in (4, 1):
            train(model.cuda(), optimizer, DEVICE, rows)
        assert card.used_bytes < WEIGHT_BYTES / 10
    assert_same(on_cpu(model), expected)


@needs_a_card
def test_a_model_may_move_between_steps_and_stays_off_a_full_card_when_it_comes_home(pair, card):
    expected, (model, optimizer), where = pair
    with planner.parallelize(model, optimizer, **where) as pipe:
        train(model, optimizer, "cpu")
        train(model.cuda(), optimizer, DEVICE, rows=1)
        assert model[0].weight.device == DEVICE
        card.limit(WEIGHT_BYTES)
        pipe.close()
        assert model[0].weight.is_cuda and optimizer.state[model[0].weight]["momentum_buffer"].is_cuda
        assert card.used_bytes < WEIGHT_BYTES / 10
    assert_same(on_cpu(model), expected)


@needs_a_card
def test_cudas_autocast_counts_for_a_model_on_the_cpu_and_so_do_its_own_regions(cluster):
    def forward(m, x, kind):
        hidden = m.b(m.a(x))
        with torch.autocast(kind, enabled=False):
            return hidden, m.c(hidden.float())

    def loop(model, optimizer, kind="cuda"):
        with torch.autocast(kind, torch.bfloat16):
            hidden, output = model(x, kind)
        assert (hidden.dtype, output.dtype) == (torch.bfloat16, torch.float32)
        output.sum().backward()
        return output

    model, x = Custom(forward).float().cpu(), numbers(4, 4).float().cpu()
    plan = hand_plan(model, (x, "cpu"), cluster(), CHAIN, microbatch_size=4)
    compare(model, loop, cluster(), plain_loop=lambda *pair: loop(*pair, "cpu"), plan=plan, tolerance=0.02)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_with_a_loss_scale_moves_no_gradient_through_the_driver(fused, cluster):
    model, moved, scales = wide().to(DEVICE, torch.float32), [], []
    outside = nn.Parameter(torch.ones((), device=DEVICE))

    def loop(model, optimizer):
        scaler, head = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**8), copy.deepcopy(outside)
        optimizer.add_param_group({"params": [head]})
        for step in range(4):
            optimizer.zero_grad()
            with mock.patch("planner.driver.journal.Journal.due", return_value=False):
                before = bytes_through_the_driver(model) if step else 0
                loss = model(numbers(4, 256).float()).square().mean() * head
                scaler.scale(loss * (torch.inf if step == 2 else 1)).backward()
                if not fused:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                scaler.step(optimizer)
                scaler.update()
                moved.extend([bytes_through_the_driver(model) - before] * (step > 0))
            scales.append(scaler.get_scale())
        return head.detach()

    plan = hand_plan(model, (numbers(4, 256).float(),), cluster(), CHAIN, microbatch_size=4)
    compare(model, loop, cluster(), plan=plan, optimizer=lambda p: adamw(p, fused=fused), tolerance=1e-4)
    assert scales == [256, 256, 128, 128] * 2
    assert 0 < max(moved) < 64 * 2**10  # One gradient has 256 KiB.


def bytes_through_the_driver(model):
    if "forward" not in vars(model):
        return 0
    links = model.forward.route.__self__._job.driver._queue.session._links.values()
    return sum(link.bytes_sent + link.bytes_received for link in links)


def test_the_trainer_in_bf16_converts_outputs_that_were_not_kept(cluster, tmp_path):
    class Wordy(tiny.Language):
        def forward(self, ids, labels):
            output = super().forward(ids, labels)
            return output | {"logits": output["logits"].repeat(1, 1, 1500)}

    torch.manual_seed(0)
    model, batch = Wordy().to(DEVICE), words(0, rows=16)
    data = [{name: value[row].cpu() for name, value in batch.items()} for row in range(16)]
    arguments = transformers.TrainingArguments(
        tmp_path, bf16=True, use_cpu=not ON_A_CARD, max_steps=2, save_strategy="no"
    )
    arguments._n_gpu = int(ON_A_CARD)  # Or the plain run uses `DataParallel`.

    def loop(model, optimizer):
        return transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()[1]

    plan = hand_plan(model, words(0, rows=8), cluster(), CHAIN, microbatch_size=8)
    pipe, _ = compare(model, loop, cluster(), plan=plan, tolerance=2e-3)
    [guarded] = pipe._job.graphs._graphs  # accelerate's wrapper must not lead the watch into the pipeline itself.
    assert id(pipe._job) not in guarded.watch._seen


@needs_a_card
def test_with_two_gpus_the_trainer_acts_as_on_one_and_data_parallel_is_refused(cluster, tmp_path):
    model = Custom(lambda m, x: m.chain(x))
    with mock.patch("torch.cuda.device_count", return_value=2), planner.parallelize(model, cluster=cluster()):
        arguments = transformers.TrainingArguments(tmp_path)
        assert arguments.n_gpu == 2
        trainer = transformers.Trainer(model, arguments)
        assert (arguments.train_batch_size, trainer.place_model_on_device) == (8, False)
        assert vars(copy.deepcopy(model)).keys() == vars(Custom(None)).keys()
        with pytest.raises(planner.ConfigError, match="`DataParallel` cannot copy"):
            model._replicate_for_data_parallel()
    assert not hasattr(model, "hf_device_map")


@needs_a_card
def test_a_model_on_the_gpu_is_captured_and_planned_as_on_the_cpu():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places, self.head = nn.Embedding(11, 8), nn.Embedding(9, 8), nn.Linear(8, 11)

        def forward(self, ids, labels):
            hidden = self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
            return nn.functional.cross_entropy(self.head(hidden.tanh()).flatten(0, 1), labels.flatten())

    def described(device):
        model, batch = Net().to(device), [torch.zeros(4, 5, dtype=torch.long, device=device) for _ in range(2)]
        return unmeasured(target_to_estimate(model, batch, None, sgd(model.parameters())))[1]

    profile, expected = described(DEVICE), described("cpu")
    assert profile.layers == expected.layers and len(profile.layers) > 1
    ones = (1e-3,) * len(profile.layers)
    timed = profile.model_copy(
        update={"timings": (Timing(kind="gpu", microbatch_size=2, forward_s=ones, backward_s=ones),)}
    )
    machines = {"devices": [{"name": f"gpu{i}", "device": f"cuda:{i}"} for i in range(2)]}
    links = {"default_link": {"bandwidth": "10Gbit/s", "latency": "0.1ms"}}
    assert len(planner.solve(timed, machines | links, stages=2).stages) == 2
