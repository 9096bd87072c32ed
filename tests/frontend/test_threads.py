"""Other threads may read, call and step. A forked child gets an error."""

import contextlib
import copy
import io
import multiprocessing
import signal
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import planner
from planner.capture import export
from planner.driver.job_lock import JobLock
from planner.frontend.tensors.threads import operators_under_way, still_at
from tests.support import optimizers, tiny
from tests.support.parity import assert_same, sgd
from tests.support.tiny import train, words

pytestmark = pytest.mark.usefixtures("workers")


@contextlib.contextmanager
def repeating(*actions):
    """Run each action over and over on a thread of its own, and raise what they raise."""
    done, interval_s = threading.Event(), sys.getswitchinterval()

    def repeat(action):
        action()
        while not done.wait(0.002):
            action()

    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(len(actions)) as pool:
        running = [pool.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            done.set()
            sys.setswitchinterval(interval_s)
        for each in running:
            each.result(60)


@pytest.mark.parametrize("step_on", ["workers", "driver"])
def test_threads_that_read_and_evaluate_change_no_step(step_on, same, monkeypatch):
    def loop(model, optimizer):
        def save():
            torch.save((model.state_dict(), optimizer.state_dict()), io.BytesIO())

        def read():
            state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
            assert all(t.isfinite().all() for t in (*model.parameters(), *model.state_dict().values(), *state))

        @torch.no_grad()
        def evaluate():
            assert model(**words(9))["loss"].isfinite()

        train(model, optimizer, [0])
        evaluate()
        with repeating(save, read, evaluate):
            return train(model, optimizer, range(8))

    monkeypatch.setattr("planner.frontend.tensors.copies._NOTABLE_BYTES", 1000)
    same(loop, step_on=step_on)


def test_a_thread_sees_nothing_of_a_capture(cluster, chain_plan):
    model = tiny.language()
    expected = copy.deepcopy(model.state_dict())
    with (
        planner.parallelize(model, cluster=cluster(), plan=chain_plan),
        repeating(lambda: assert_same(copy.deepcopy(model.state_dict()), expected, 0)),
    ):
        model(**words(0))
        model.eval()(**words(0))


def test_a_thread_that_comes_in_the_middle_of_a_trace_waits(cluster, chain_plan, monkeypatch):
    model, plain, check = tiny.language(), tiny.language(), export._refuse_custom_backward
    layer = next(module for module in model.modules() if isinstance(module, torch.nn.Linear))
    weight, tracing = layer.weight.detach().clone(), threading.Event()

    def linger(outputs):
        if not tracing.is_set():
            tracing.set()
            time.sleep(0.3)
        check(outputs)

    def once_tracing(action):
        assert tracing.wait(60)
        with ThreadPoolExecutor(1) as newer:
            return newer.submit(action).result()

    monkeypatch.setattr(export, "_refuse_custom_backward", linger)
    actions = (lambda: layer.weight.clone(), lambda: copy.deepcopy(model), lambda: model(**words(1))["loss"].item())
    with planner.parallelize(model, cluster=cluster(), plan=chain_plan), ThreadPoolExecutor(3) as pool:
        running = [pool.submit(once_tracing, action) for action in actions]
        model(**words(0))
        read, copied, loss = (each.result(60) for each in running)
    assert_same((read, copied.state_dict(), loss), (weight, plain.state_dict(), plain(**words(1))["loss"].item()))


@pytest.mark.parametrize("later", [False, True])
def test_a_thread_that_holds_a_parameter_waits_for_a_capture(later, same, monkeypatch):
    check, tracing = export._refuse_custom_backward, threading.Event()

    def linger(outputs):
        if not tracing.is_set():
            tracing.set()
            time.sleep(0.3)
        check(outputs)

    def edit(weight):
        weight.data.mul_(0.5)
        return None if weight.grad is None else weight.grad.clone()

    def loop(model, optimizer, pool=None):
        weight = model.blocks[1].weight
        train(model, optimizer, [0] * later)
        tracing.clear()
        running = pool and pool.submit(lambda: tracing.wait(60) and edit(weight))
        with torch.no_grad():
            before = model(**words(1))["loss"].item()
        return before, running.result(60) if running else edit(weight), train(model, optimizer, [2])

    monkeypatch.setattr(export, "_refuse_custom_backward", linger)
    with ThreadPoolExecutor(1) as pool:
        same(lambda *pair: loop(*pair, pool), plain_loop=loop)


def test_an_operator_is_under_way_until_its_thread_has_left_that_instruction():
    begun, gate, done = threading.Event(), threading.Lock(), threading.Event()

    def compute(operator=gate.acquire):
        begun.set()
        operator()
        done.wait(60)

    def mine(positions):
        return {position for position in positions if position.thread == thread.ident}

    with gate:
        (thread := threading.Thread(target=compute)).start()
        assert begun.wait(60)
        time.sleep(0.05)
        positions = mine(operators_under_way())
        assert len(positions) == 1 and still_at(positions) == positions
    deadline = time.monotonic() + 60
    while (still_at(positions) or mine(operators_under_way())) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not still_at(positions) and not mine(operators_under_way())
    done.set()


@pytest.mark.parametrize("given", [None, torch.ones(1)])
def test_a_librarys_thread_that_waits_in_compiled_code_counts_only_if_it_has_a_tensor(given):
    library = {"__name__": "library"}
    path = f"{sysconfig.get_path('purelib')}/library.py"
    exec(compile("def serve(begin, block, given):\n    begin()\n    block()", path, "exec"), library)
    begun, lock = threading.Event(), threading.Lock()
    with lock:
        (thread := threading.Thread(target=library["serve"], args=(begun.set, lock.acquire, given))).start()
        deadline = time.monotonic() + 30
        while (frame := sys._current_frames()[thread.ident]).f_code.co_filename != path or frame.f_lineno != 3:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert any(each.thread == thread.ident for each in operators_under_way()) == (given is not None)
    thread.join(30)


def test_a_call_waits_for_another_threads_step_on_the_driver(same):
    halfway, waited = threading.Event(), threading.Event()

    class Slow(optimizers.Plain):
        @torch.no_grad()
        def step(self):
            for number, parameter in enumerate(optimizers.parameters_of(self)):
                parameter.mul_(0.9)
                if number == 1:
                    halfway.set()
                    waited.wait(0.3)

    def loop(model, optimizer):
        model(**words(0))["loss"].backward()
        halfway.clear()
        with ThreadPoolExecutor(1) as pool:
            stepping = pool.submit(optimizer.step)
            assert halfway.wait(60)
            loss = model(**words(1))["loss"].item()
            stepping.result(60)
        return loss

    def in_turn(model, optimizer):
        model(**words(0))["loss"].backward()
        optimizer.step()
        return model(**words(1))["loss"].item()

    same(loop, optimizer=Slow, plain_loop=in_turn, on_driver="unused")


def test_a_step_that_raised_keeps_no_thread_out(same):
    def loop(model, optimizer):
        train(model, optimizer, [0])
        with pytest.raises(FloatingPointError):
            train(model, optimizer, [1])
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(train, model, optimizer).result(60)

    same(loop, optimizer=optimizers.Halfway, on_driver="unused")


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_an_interrupt_leaves_the_lock_free_wherever_it_lands():
    def interrupt(*_):
        raise KeyboardInterrupt

    def is_free():
        return lock.acquire(timeout=5) and lock.release() is None

    lock, before = JobLock(), signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(100):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 2e-4)
                while True:
                    with lock, lock:
                        pass
    finally:
        signal.signal(signal.SIGVTALRM, before)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_free).result()


def test_a_forked_child_is_refused_and_a_loaders_is_unharmed(cluster, chain_plan):
    model, plain, batch = tiny.language(), tiny.language(), words(0)
    optimizer, reference, forking = (
        sgd(model.parameters()),
        sgd(plain.parameters()),
        multiprocessing.get_context("fork"),
    )

    def child():
        weight = model.embed.weight
        for use in (
            model.state_dict,
            lambda: model(**batch),
            lambda: weight.grad,
            lambda: torch.tensor(weight),
            lambda: optimizer.state[weight]["momentum_buffer"].sum(),
            optimizer.step,
            pipe.close,
        ):
            with pytest.raises(planner.ConfigError, match="forked"):
                use()

    with planner.parallelize(model, optimizer, cluster(), plan=chain_plan) as pipe:
        train(model, optimizer)
        (process := forking.Process(target=child)).start()
        process.join(30)
        process.kill()
        assert process.exitcode == 0
        loader = torch.utils.data.DataLoader(range(3), num_workers=1, multiprocessing_context=forking, timeout=60)
        train(model, optimizer, [int(seed) for seed in loader])
    train(plain, reference)
    train(plain, reference, range(3))
    assert_same(model.state_dict(), plain.state_dict())
