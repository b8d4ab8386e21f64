"""What capture accepts, and how it reports what it does not."""

import inspect
import random
import re

import pytest
import torch
import torch.nn.functional as F
from graph_runs import capture_function
from small_models import Function
from torch import nn
from torch.testing import assert_close

from tumamba.export.graph.capture import CHUNK_SCAN, SCAN, Exportable, capture_graph
from tumamba.export.graph.loops import describe_unrolled_loops
from tumamba.export.graph.passes import run_graph_passes
from tumamba.export.graph.state import check_stateless
from tumamba.runtimes.errors import TumambaError


def wrap_model(model, **options):
    return Exportable(model.eval(), None, 2, **options).eval()


def count_ops(graph, op):
    return len(graph.graph.find_nodes(op="call_function", target=op))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.dropout(x, 0.5), "Dropout is active"),
        (lambda x: F.dropout2d(x[None, None], 0.5), "random numbers .*bernoulli"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "Dropout is active"),
        (lambda x: F.gumbel_softmax(x, hard=True), r"random numbers .*exponential.*`deterministic=True`"),
        (lambda x: x[:, torch.randperm(8)], r"random numbers .*randperm"),
        (lambda x: x / 255 if x.max() > 10 else x, "depends on tensor values"),
    ],
)
def test_error_names_cause_and_line(function, message):
    with pytest.raises(TumambaError, match=message) as error:
        capture_graph(wrap_model(Function(function)), [torch.randn(1, 8)])
    assert f"{__file__}:{function.__code__.co_firstlineno})" in str(error.value)


def test_inactive_and_unused_random_ops_are_accepted():
    def apply_inactive_ops(x):
        torch.rand(3)
        x = F.dropout(F.dropout(x, 0.5, training=False), 0.0)
        return F.rrelu(F.scaled_dot_product_attention(x, x, x))

    x = torch.randn(2, 4)
    assert_close(capture_function(apply_inactive_ops, x)(x), apply_inactive_ops(x))


def test_deterministic_option():
    def sample_tokens(x):
        noise = torch.randn_like(x) + torch.rand(x.shape) + torch.normal(x, 2.0)
        noise = noise + torch.empty_like(x).exponential_().log() + torch.empty_like(x).uniform_(-1, 3)
        return F.gumbel_softmax(x, hard=True, dim=0), F.gumbel_softmax(x, 2.0), F.dropout(x) + noise

    x, model = torch.randn(3, 4), wrap_model(Function(sample_tokens), deterministic=True)
    expected = F.one_hot(x.argmax(0), 3).T.float(), (x / 2).softmax(1), 2 * x + 1.5
    assert_close((model(x), capture_graph(model, [x])(x)), (expected, expected))


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.register_buffer("memory", torch.zeros(1, 8))
        self.update, self.first, self.history, self.count = update, None, [], 0

    def forward(self, x):
        return self.update(self, x)


def store_first_input(self, x):
    self.first = x if self.first is None else self.first
    return x - self.first


@pytest.mark.parametrize(
    ("update", "name"),
    [
        (lambda self, x: self.memory.mul_(0.8).add_(x).tanh(), "0.memory"),
        (lambda self, x: setattr(self, "memory", self.memory + x) or self.memory, "0.memory"),
        (lambda self, x: self.history.append(x) or sum(self.history), "0.history"),
        (lambda self, x: setattr(self, "count", self.count + 1) or x * self.count, "0.count"),
        (store_first_input, "0.first"),
    ],
)
def test_state_error_names_attribute(update, name):
    model = nn.Sequential(layer := Stateful(update))
    with pytest.raises(TumambaError, match=f"forward writes {name}, so"):
        check_stateless(wrap_model(model), [torch.randn(1, 8)])
    assert (layer.memory.any(), layer.first, layer.history, layer.count) == (False, None, [], 0)


def test_python_random_numbers_are_rejected():
    with pytest.raises(TumambaError, match="random numbers from Python"):
        check_stateless(wrap_model(Function(lambda x: x + random.random())), [torch.ones(1, 8)])


def test_caches_and_logs_are_accepted():
    def update_cache(self, x):
        self.first = torch.arange(8.0) if self.first is None else self.first
        self.memory.add_(x)
        return x + self.first

    model, x = wrap_model(Stateful(update_cache)), torch.randn(1, 8)
    check_stateless(model, [x])
    graph = run_graph_passes(capture_graph(model, [x]))
    assert_close(graph(x), model(x))
    assert len(list(graph.buffers())) == 1


class Tagged(torch.Tensor):
    def triple(self):
        return self * 3


def test_tensor_subclass():
    def wrap_tensors(x):
        return Tagged(x + 1).relu().triple() + x.as_subclass(Tagged)

    x = torch.randn(2, 3)
    assert_close(capture_function(wrap_tensors, x)(x), (x + 1).relu() * 3 + x)
    assert type(wrap_tensors(x)) is Tagged and not hasattr(x, "triple")


def test_forward_kwargs_and_integers():
    class Lookup(nn.Module):
        def forward(self, ids, scale):
            return (y := torch.arange(9.0)[ids] * scale), y.argmax(1)

    ids, model = (
        torch.tensor([[1, 7]]),
        wrap_model(Lookup(), forward_kwargs={"scale": 2}, integer_outputs=True),
    )
    assert_close(capture_graph(model, [ids])(ids), (ids * 2.0, torch.tensor([1])))


def run_time_loop(x):
    state, states = torch.zeros_like(x[:, 0]), []
    for step in x.unbind(1):
        state = state * 0.9 + step
        states.append(state.tanh())
    return torch.stack(states, 1)


def test_time_loop_is_reported_once():
    graph = capture_function(lambda x: run_time_loop(run_time_loop(x)) + 1, torch.ones(1, 34, 2))
    (warning,) = describe_unrolled_loops(graph)
    line = inspect.getsourcelines(run_time_loop)[1] + 3
    assert re.search(rf"test_capture.py:{line}\).*tumamba.scan.selective_scan", warning)


def test_other_loops_are_not_reported():
    def run_other_loops(x):
        heads = torch.stack([x[:, index].exp() for index in range(34)], 1)
        for _ in range(34):
            heads = heads.tanh()
        return heads

    assert not describe_unrolled_loops(capture_function(run_other_loops, torch.ones(1, 34)))


def assert_scans_replaced(model, x, op, count):
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    graph = capture_graph(exportable := wrap_model(model), [x])
    assert count_ops(graph, op) == count
    assert_close(graph(x), exportable(x), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_transformers_layers_use_scan_ops(version):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "state_size": 4}
    if version == 1:
        model = transformers.MambaModel(transformers.MambaConfig(**sizes))
    else:
        config = transformers.Mamba2Config(**sizes, num_heads=4, head_dim=4, n_groups=2, chunk_size=8)
        model = transformers.Mamba2Model(config)
    assert_scans_replaced(model, torch.randint(9, (2, 21)), SCAN if version == 1 else CHUNK_SCAN, 1)


@pytest.mark.parametrize("pscan", [False, True])
def test_mambapy_layers_use_scan_op(pscan):
    mamba = pytest.importorskip("mambapy.mamba")
    assert_scans_replaced(
        mamba.MambaBlock(mamba.MambaConfig(8, 1, pscan=pscan)), torch.randn(2, 11, 8), SCAN, 1
    )


def test_modified_scan_method_is_not_replaced():
    mamba = pytest.importorskip("mambapy.mamba")

    class ReversedBlock(mamba.MambaBlock):
        def selective_scan(self, *inputs):
            return super().selective_scan_seq(*inputs).flip(1)

    assert_scans_replaced(ReversedBlock(mamba.MambaConfig(8, 1)), torch.randn(1, 3, 8), SCAN, 0)
