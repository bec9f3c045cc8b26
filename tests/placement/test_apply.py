"""The oracle is always the unplaced model."""

import copy
import random
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mlsys_kit import placement
from mlsys_kit.placement.graph import trace
from mlsys_kit.placement.private import tensors
from mlsys_kit.placement.replay import Replay
from mlsys_kit.workloads.translation import NMT, Transformer
from mlsys_kit.workloads.vision import Branches, conv

CORES = ["cpu:0", "cpu:1", "cpu:2"]
TEAMS = [
    pytest.param(CORES, id="cores"),
    pytest.param(["cpu:0", "gpu:0"], id="cpu and gpu", marks=pytest.mark.gpu),
    pytest.param(["gpu:0/stream:0", "gpu:0/stream:1"], id="streams", marks=pytest.mark.gpu),
]


class Model(nn.Module):
    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def linear():
    return nn.Linear(4, 4)


def weight():
    return nn.Parameter(torch.randn(4, 4))


def rows(count=6):
    return torch.randn(count, 4, requires_grad=True)


def tied():
    model = Model(lambda m, x: m.layer10(m.layer1(x).tanh()), layer1=linear(), layer10=linear())
    model.layer10.weight = model.layer1.weight
    return model


def masked(m, x):
    a, b = m.f(x), m.g(x)
    a[x > 0] = b[x > 0]
    return a


def through_a_view(m, x):
    a = m.f(x)
    before, view = a + 1, a[:, :2]
    view.mul_(m.g(x)[:, :2].detach())
    return a + before


def without_gradient(m, x):
    with torch.no_grad():
        scale = m.g(x).abs() + torch.ones(4)
    return m.f(x) * scale


def with_example(model, **sizes):
    return model, model.example(**sizes)


CASES = {
    "residual": lambda: Model(lambda m, x: x + m.f(x).relu(), f=linear()),
    "tied": tied,
    "root parameter": lambda: Model(lambda m, x: m.g(m.f(x @ m.w) @ m.w), f=linear(), g=linear(), w=weight()),
    "x @ w @ w": lambda: Model(lambda m, x: x @ m.w @ m.w, w=weight()),
    "mask": lambda: Model(masked, f=linear(), g=linear()),
    "view": lambda: Model(through_a_view, f=linear(), g=linear()),
    "ones": lambda: Model(lambda m, x: m.f(x)[:2, :2] + torch.ones(2, 2) + torch.tensor(3.0), f=linear()),
    "no_grad": lambda: Model(without_gradient, f=linear(), g=linear()),
    "batch norm": lambda: nn.Sequential(linear(), nn.BatchNorm1d(4), nn.ReLU(inplace=True), linear()),
    "cumulative batch norm": lambda: nn.Sequential(linear(), nn.BatchNorm1d(4, momentum=None), linear()),
    "structure": lambda: Model(
        lambda m, x: {"a": (m.f(x).max(1), None), "x": x, "n": 3}, f=linear(), unused=linear()
    ),
    "lstm": lambda: nn.LSTM(4, 4),
    "nmt": lambda: with_example(NMT(2, 8, 11), batch=2, steps=3),
    "transformer": lambda: with_example(Transformer(1, 8, 11), batch=2, steps=3),
    "branches": lambda: (Branches([conv(3, 2), conv(3, 2, 3)]), (torch.randn(2, 3, 5, 5),)),
}


def scattered(model, args, team, seed):
    rng = random.Random(seed)
    return {name: rng.choice(team) for name in trace(model, args, {}).ops}


def step(model, args):
    model.zero_grad()
    args = copy.deepcopy(args)
    outputs = tensors(model(*args))
    sum(x.square().sum() for x in outputs if x.requires_grad).backward()
    gradients = {name: p.grad for name, p in model.named_parameters()}
    return outputs, gradients, [x.grad for x in args], dict(model.named_buffers())


def same(got, expected):
    assert_close(got, expected, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def full_precision():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("team", TEAMS)
@pytest.mark.parametrize("case", CASES)
def test_outputs_gradients_and_buffers_are_the_models(case, team):
    made = CASES[case]()
    original, args = made if isinstance(made, tuple) else (made, (rows(),))
    for seed in range(3):
        plain, model = copy.deepcopy(original), copy.deepcopy(original)
        placed = placement.apply(model, scattered(model, args, team, seed))
        for _ in range(2):
            same(step(placed, args), step(plain, args))
        with torch.inference_mode():
            same(tensors(placed(*args)), tensors(plain(*args)))


@pytest.mark.parametrize("team", TEAMS)
def test_a_training_script_works_unchanged(team):
    model = nn.Sequential(tied(), nn.BatchNorm1d(4), linear())
    plain, batches = copy.deepcopy(model), [rows(n) for n in (6, 6, 6, 6, 3)]
    parameters = list(model.parameters())
    placed = placement.apply(model, scattered(model, (batches[0],), team, 0))
    assert all(a is b for a, b in zip(placed.parameters(), parameters, strict=True))
    assert model[0].layer1.weight is model[0].layer10.weight
    for module in (placed, plain):
        optimizer = torch.optim.SGD(module.parameters(), 0.01, momentum=0.9)
        for x in batches:
            step(module, (x,))
            optimizer.step()
    same(placed.state_dict(), plain.state_dict())
    twin = copy.deepcopy(placed.eval())
    expected = plain.eval()(batches[0])
    same(placed(batches[0]), expected)
    placed.load_state_dict({name: torch.ones_like(x) for name, x in plain.state_dict().items()})
    same(twin(batches[0]), expected)
    assert not torch.allclose(placed(batches[0]), expected)


def test_dropout_draws_what_the_model_would():
    model = Model(lambda m, x: m.drop(m.f(x)) + m.drop(x) * m.drop(x), f=linear(), drop=nn.Dropout())
    x, results = rows(50), []
    for module in (copy.deepcopy(model), placement.apply(model, scattered(model, (x,), CORES, 1))):
        torch.manual_seed(1)
        results.append(step(module, (x,)))
    same(*results)


def test_an_input_written_in_place_is_written_for_the_caller():
    model = Model(lambda m, x, scale=1: m.f(x.mul_(scale)), f=linear())
    x = torch.ones(2, 4)
    placed = placement.apply(model, scattered(model, (x,), CORES, 0))
    for scale in (2, 3):
        same(placed(x, scale=scale), model.f(x))
    assert x.eq(6).all()


def test_a_changed_setting_is_not_ignored():
    model = Model(lambda m, x: m.f(x) * m.temperature, f=linear(), temperature=1.0)
    x = rows()
    placed = placement.apply(model, scattered(model, (x,), CORES, 0))
    placed(x)
    model.temperature = 2.0
    same(placed(x), model(x))
    placed.temperature = 3.0
    same(placed(x), 3 * model.f(x))
    model.f.register_forward_hook(lambda _module, _args, output: -output)
    same(placed(x), model(x))


@dataclass(slots=True)
class Config:
    scales: list

    @property
    def total(self):
        return sum(self.scales)


class Shared:
    scale = 2


def first_slope(layers):
    return next(iter(layers.values())).weight


def move_to_end(layers):
    layers["a"] = layers.pop("a")


OPTIONS = {"scale": 2}

# What the model holds, how its forward pass reads that, and a change.
CHANGES = {
    "list": (lambda: [2, 5], lambda c: c[0], lambda c: c.reverse()),
    "length": (lambda: [[1], []], lambda c: len(c[0]), lambda c: c[1].append(c[0].pop())),
    "dict": (lambda: {"a": {"b": 2}}, lambda c: c["a"]["b"], lambda c: c["a"].update(b=3)),
    "key": (lambda: {"a": 2}, lambda c: c.get("b", 1), lambda c: c.update(b=c.pop("a"))),
    "order": (lambda: nn.ModuleDict({"a": nn.PReLU(4), "b": nn.PReLU(4, 2)}), first_slope, move_to_end),
    "set": (lambda: {"a"}, lambda c: 1 + ("b" in c), lambda c: c.add("b")),
    "object": (lambda: SimpleNamespace(a=2), lambda c: c.a, lambda c: setattr(c, "a", 3)),
    "new name": (SimpleNamespace, lambda c: getattr(c, chr(97), 1), lambda c: setattr(c, "a", 3)),
    "property": (lambda: Config([1, 2]), lambda c: c.total, lambda c: c.scales.append(4)),
    "class": (Shared, lambda c: c.scale, lambda _: setattr(Shared, "scale", Shared.scale + 1)),
    "global": (list, lambda _: OPTIONS["scale"], lambda _: OPTIONS.update(scale=OPTIONS["scale"] + 1)),
    "array": (lambda: np.ones(2), lambda c: float(c[1]), lambda c: c.fill(3)),
    "tensor": (lambda: [torch.ones(4)], lambda c: c[0], lambda c: c.insert(0, c.pop() + 1)),
    "tensor's data": (lambda: [torch.ones(4)], lambda c: c[0], lambda c: c[0].add_(1)),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_inside_what_the_model_holds_is_not_ignored(case):
    make, read, change = CHANGES[case]
    held, x = make(), rows()
    model = Model(lambda m, x: m.f(x) * read(m.held), f=linear(), held=held)
    placed = placement.apply(model, {"f.linear": "cpu:0"})
    first = placed(x)
    assert model.held is held
    change(held)
    same(placed(x), model(x))
    assert not torch.allclose(placed(x), first)


def test_what_the_forward_pass_does_not_read_costs_no_new_trace():
    options = SimpleNamespace(scale=2.0, epoch=0)
    model = Model(lambda m, x: m.f(x) * m.options.scale + m.mask, f=linear(), options=options, losses=[])
    placed, x = placement.apply(model, {"f.linear": "cpu:0"}), rows()
    for options.epoch in range(6):
        options.scale, model.mask = float("2"), torch.randn(4)
        same(placed.train(options.epoch % 2 == 0)(x), model(x))
        model.losses.append(options.epoch)
    assert len(placed._runs) == 2  # one for each mode


def test_weights_of_another_type_or_shape_get_another_trace():
    model = Model(lambda m, i: m.w[i] + torch.ones(m.w.shape[1], dtype=m.w.dtype) / 3, w=weight())
    placed, i = placement.apply(model, {"w": "cpu:0"}), torch.tensor([1])
    placed(i)
    assert torch.equal(placed.double()(i), model(i))
    model.w = nn.Parameter(torch.ones(2, 3))
    same(placed(i), model(i))


def test_a_layer_in_a_plain_list_gets_its_gradient():
    layer, x = linear(), rows()
    model = Model(lambda m, x: m.f(m.layers[0](x)), f=linear(), layers=[layer])
    placed = placement.apply(model, {"f.linear": "cpu:0"})
    same(*(torch.autograd.grad(module(x).sum(), layer.weight) for module in (placed, model)))


def test_a_placed_container_is_still_one():
    model, x = nn.Sequential(linear(), nn.ReLU()), rows()
    placed = placement.apply(model, {"0.linear": "cpu:0"})
    assert (len(placed), list(placed), placed[-1]) == (2, [*model], model[1])
    placed(x)
    placed[1] = nn.Tanh()
    same(placed(x), model[0](x).tanh())
    single = placement.apply(linear(), {"linear": "cpu:0"})
    assert single
    with pytest.raises(TypeError, match="'Linear' has no len"):
        len(single)


def test_a_lazy_module_must_have_been_called():
    model, x = nn.Sequential(nn.LazyLinear(4)), rows()
    placed = placement.apply(model, {"0.linear": "cpu:0"})
    for use in (placed, lambda x: placement.capture(model, (x,), devices=placement.gpus(2))):
        with pytest.raises(ValueError, match=r"0 is a LazyLinear.*Call the model once"):
            use(x)
    expected = model(x)
    same(placed(x), expected)


def test_keyword_arguments_keep_their_order():
    model = Model(lambda m, **parts: m.f(torch.cat([*parts.values()])), f=linear())
    placed, a, z = placement.apply(model, {"f.linear": "cpu:1"}), rows(), rows()
    same(placed(z=z, a=a), model(z=z, a=a))
    same(placed(a=a, z=z), model(a=a, z=z))


def test_weights_that_are_untied_later_are_read_apart():
    model, x = tied(), rows()
    placed = placement.apply(model, scattered(model, (x,), CORES, 0))
    placed(x)
    model.layer1.weight = weight()
    same(step(placed, (x,)), step(model, (x,)))


def recurrent(m, x):
    y = m.f(x) if m.kept is None else m.f(x) + m.kept
    m.kept = y.detach()
    return y


def cached(m, x):
    if m.kept is None:
        m.kept = torch.arange(4.0)
    return m.f(x) + m.kept


def noted(m, x):
    m.kept = m.f(x)
    return 2 * m.kept


def remembered(m, x):
    m.kept.append(m.f(x).detach())
    return m.f(x) + sum(m.kept)


def cached_by_size(m, x):
    return m.f(x) + m.kept.setdefault(len(x), torch.arange(4.0))


def under_a_made_up_name(m, x):
    y = m.f(x) + getattr(m, f"_h{len(x)}", 0)
    setattr(m, f"_h{len(x)}", y.detach())
    return y


def counted(m, x):
    m.kept["calls"] += 1
    return m.f(x) * m.kept["calls"]


def flagged(m, x):
    scale, m.kept = 1 + m.kept, False
    return scale * m.f(x)


def reversed_by_hook(m, x):
    y = m.f(x)
    y.register_hook(torch.neg)
    return y


def averaged(m, x):
    m.kept.data = 0.9 * m.kept + 0.1 * x.detach().mean(0)
    return m.f(x - m.kept)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("body", "kept", "message"),
    [
        (recurrent, None, "carries kept"),
        (recurrent, torch.zeros(6, 4), "carries kept"),
        (remembered, [], "carries kept"),
        (under_a_made_up_name, None, "carries _h6"),
        (counted, {"calls": 0}, r"changes kept\['calls'\]"),
        (flagged, True, "changes kept"),
        (reversed_by_hook, None, "drops a hook"),
        (averaged, nn.Buffer(torch.zeros(4)), "x.data = y"),
    ],
)
def test_what_a_trace_would_lose_is_refused(body, kept, message):
    placed = placement.apply(Model(body, f=linear(), kept=kept), {"f.linear": "cpu:0"})
    with pytest.raises(ValueError, match=message):
        placed(rows())


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(("body", "kept"), [(cached, None), (noted, None), (cached_by_size, {})])
def test_a_cache_or_a_note_is_not_state(body, kept):
    model = Model(body, f=linear(), kept=kept)
    plain, placed = copy.deepcopy(model), placement.apply(model, {"f.linear": "cpu:0"})
    for x in (rows(), rows()):
        same(step(placed, (x,)), step(plain, (x,)))


@dataclass(slots=True)
class Memory:
    h: object = None


def carried_inside(m, x):
    y = m.f(x) if m.state.h is None else m.f(x) + m.state.h
    m.state.h = y.detach()
    return y


def listed_inside(m, x):
    m.state.h.append(m.f(x).detach())
    return m.f(x) + sum(m.state.h)


def carried_in_a_new_object(m, x):
    y = m.f(x) if m.state is None else m.f(x) + m.state.h
    m.state = Memory(y.detach())
    return y


def carried_in_a_new_attribute(m, x):
    y = m.f(x) + getattr(m.state, "h", 0)
    m.state.h = y.detach()
    return y


@pytest.mark.parametrize(
    ("body", "state"),
    [
        (carried_inside, SimpleNamespace(h=None)),
        (carried_inside, SimpleNamespace(h=torch.zeros(6, 4))),
        (carried_inside, Memory()),
        (listed_inside, Memory([])),
        (carried_in_a_new_object, None),
        (carried_in_a_new_object, Memory(torch.zeros(6, 4))),
        (carried_in_a_new_attribute, SimpleNamespace()),
    ],
)
def test_a_tensor_carried_inside_an_object_is_refused_and_the_object_is_left_alone(body, state):
    model, h, text = Model(body, f=linear(), state=state), getattr(state, "h", None), repr(state)
    with pytest.raises(ValueError, match=r"carries state\.h from"):
        placement.apply(model, {"f.linear": "cpu:0"})(rows())
    assert model.state is state and getattr(state, "h", None) is h and repr(state) == text


def test_a_cache_or_a_note_inside_an_object_is_not_state():
    def body(m, x):
        if m.state.cache is None:
            m.state.cache = torch.arange(4.0)
        m.state.note = m.f(x) * m.state.scale + m.state.cache
        return 2 * m.state.note

    state = SimpleNamespace(cache=None, scale=torch.randn(4), lock=threading.Lock())
    model, x = Model(body, f=linear(), state=state), rows()
    placed = placement.apply(model, {"f.linear": "cpu:0"})
    first = placed(x)
    assert state.cache is None and not hasattr(state, "note")
    same(first, model(x))
    same(placed(x), first)


def test_arguments_of_the_wrong_kind_are_named():
    model, args, cluster = linear(), (rows(),), placement.gpus(2)
    with pytest.raises(TypeError, match="result of search"):
        placement.apply(model, placement.capture(model, args, devices=cluster))
    with pytest.raises(TypeError, match="cap for each device"):
        placement.capture(model, args, devices=cluster, memory_bytes=100)
    with pytest.raises(ValueError, match="Unknown device 'gpu:2'"):
        placement.capture(model, args, devices=cluster, expert={"": "gpu:2"})


meeting = threading.Barrier(2, timeout=30)


@torch.library.custom_op("mlsys_kit_tests::meet", mutates_args=())
def meet(x: torch.Tensor) -> torch.Tensor:
    meeting.wait()
    return x.clone()


meet.register_fake(torch.empty_like)
meet.register_autograd(lambda _, gradient: meet(gradient))


def test_devices_work_at_the_same_time_in_both_directions():
    x = rows()
    placed = placement.apply(Model(lambda _, x: meet(x) + meet(x)), {"meet": "cpu:0", "meet#2": "cpu:1"})
    placed(x).sum().backward()
    assert x.grad.eq(2).all()


def test_an_error_on_one_device_reaches_the_caller_and_the_model_survives():
    model = nn.Sequential(nn.Embedding(5, 4), linear())
    placed = placement.apply(model, {"0.embedding": "cpu:0", "1.linear": "cpu:1"})
    with pytest.raises(IndexError):
        placed(torch.tensor([9]))
    same(placed(torch.tensor([1])), model(torch.tensor([1])))


def test_what_would_be_silently_wrong_is_refused():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, gradient: -gradient)

    with pytest.raises(ValueError, match="backward of Reversed"):
        placement.apply(Model(lambda _, x: Reversed.apply(x)), {"mul": "cpu:0"})(rows())
    placed, x = placement.apply(linear(), {"linear": "cpu:0"}), rows()
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(placed(x).sum(), x, create_graph=True)
    hooked = nn.Sequential(linear())
    hooked[0].register_full_backward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="hook"):
        placement.apply(hooked, {"0.linear": "cpu:0"})(x)
    counting = Model(lambda m, x: setattr(m, "calls", m.calls + 1) or x * m.calls, calls=0)
    with pytest.raises(ValueError, match="changes calls"):
        placement.apply(counting, {"mul": "cpu:0"})(x)
    with pytest.raises(ValueError, match="another model"):
        placement.apply(linear(), {"conv2d": "cpu:0"})(x)
    with pytest.raises(ValueError, match="Unknown device 'tpu'"):
        placement.apply(linear(), {"linear": "tpu"})


def rerun(work, _device):
    """Stands in for a CUDA graph: every replay fills the tensors of the recording."""
    recorded = work()

    def replay():
        for old, new in zip(recorded, work(), strict=True):
            if old is not None:
                old.data.copy_(new)

    return recorded, replay


def test_replayed_graphs_keep_results_apart_and_warm_up_without_a_trace():
    model = CASES["batch norm"]()
    plain, first, second = copy.deepcopy(model), rows(), rows()
    placed = placement.apply(model, scattered(model, (first,), CORES, 0))
    same(step(placed, (first,)), step(plain, (first,)))
    ((run, _),) = placed._runs.values()
    run.record = rerun
    for x in (first, second):
        same(step(placed, (x,)), step(plain, (x,)))
    assert [type(replay) for replay in run.replays.values()] == [Replay]
    for module in (placed, plain):  # two calls before one backward pass
        module.zero_grad()
        (module(first) * module(second)).sum().backward()
    same([p.grad for p in placed.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.gpu
def test_streams_run_inside_a_cuda_graph():
    model, (x,) = CASES["branches"]()
    model, x = model.cuda().eval(), x.cuda()
    problem = placement.capture(model, (x,), devices=["gpu:0/stream:0", "gpu:0/stream:1"])
    placed = placement.apply(model, problem.by_module({"": "gpu:0/stream:0", "1": "gpu:0/stream:1"}))
    with torch.no_grad():
        same(placed(x), model(x))
    assert placed.explain().startswith("Runs inside a CUDA graph.")
