"""`cellfuse.torch` against the layers of `torch.nn` that it derives from."""

import copy
import os
import pickle
import random
import subprocess
import sys
import weakref

import pytest

import cellfuse
from cellfuse import InputError, UnsupportedError
from cellfuse.frontend.python import trees
from cellfuse.functions.programs import Programs

torch = pytest.importorskip("torch")
rnn = torch.nn.utils.rnn
accelerate = cellfuse.torch.accelerate


def twins(kind="GRU", *arguments, **options):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(*(arguments or (3, 4)), **options)
    return accelerate(copy.deepcopy(theirs)), theirs


def sequence(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(shape or (5, 2, 3), generator=generator, dtype=dtype, requires_grad=True)


def outcome(layer, leaves, call):
    """The results of a call, and the gradients of a loss that weighs each of their elements differently."""
    results = [x for x in trees.flatten(call(layer))[0] if x is not None]
    loss = sum((y.cpu() * sequence(*y.shape)).sum() for y in results if y.is_floating_point())
    return [*results, *torch.autograd.grad(loss, [*leaves, *layer.parameters()])]


def assert_alike(ours, theirs, leaves, call, tolerance=1e-4):
    actual, expected = (outcome(layer, leaves, call) for layer in (ours, theirs))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def is_fused(y):
    return "Compiled" in type(y.grad_fn).__name__


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "seed", [0, 4, 8, 9, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(12, 24))]
)
def test_drawn_options_match_pytorch(seed):
    draw = random.Random(seed)
    kind = ["LSTM", "GRU", "RNN"][seed % 3]
    form = ["packed", "dense", "unbatched", "sorted"][seed // 3 % 4]
    features, hidden, layers = draw.randint(1, 9), draw.randint(2, 20), draw.randint(1, 2)
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    options["dtype"] = dtype = draw.choice([torch.float32] * 3 + [torch.float64])
    if kind == "LSTM":
        options["proj_size"] = draw.choice([0, draw.randrange(1, hidden)])
    if kind == "RNN":
        options["nonlinearity"] = draw.choice(["tanh", "relu"])
    ours, theirs = twins(kind, features, hidden, layers, **options)
    has_state = draw.random() < 0.6
    for _ in range(1 if seed < 12 else 2):  # a second shape gets general code
        steps, rows = draw.randint(1, 7), draw.randint(1, 5)
        batch = [] if form == "unbatched" else [rows]
        x = sequence(*([*batch, steps] if ours.batch_first else [steps, *batch]), features, dtype=dtype)
        sizes = [ours.proj_size or hidden, hidden][: 1 + (kind == "LSTM")] * has_state
        states = [sequence(layers * (1 + ours.bidirectional), *batch, n, dtype=dtype) for n in sizes]
        lengths = [draw.randint(1, steps) for _ in range(rows)]

        def call(layer, x=x, states=states, lengths=lengths):
            if form in ("packed", "sorted"):
                lengths = sorted(lengths, reverse=True) if form == "sorted" else lengths
                x = rnn.pack_padded_sequence(x, lengths, layer.batch_first, form == "sorted")
            return layer(x, (tuple(states) if kind == "LSTM" else states[0]) if states else None)

        assert_alike(ours, theirs, [x, *states], call)


@pytest.mark.parametrize(
    "target",
    [pytest.param("cuda-emulated", marks=pytest.mark.thorough), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_cuda_code_matches_pytorch(target, monkeypatch):
    if target == "cuda-emulated":  # host tensors would choose the CPU
        monkeypatch.setattr(cellfuse.torch, "Programs", lambda _, *rest: Programs(target, *rest))
        monkeypatch.setattr(cellfuse.torch, "_compiled", cellfuse.torch._compiled.__wrapped__)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    device = "cuda" if target == "cuda" else "cpu"
    ours, theirs = (layer.to(device) for layer in twins("LSTM", 3, 6, proj_size=4, bidirectional=True))
    x = sequence(5, 3, 3)
    assert_alike(
        ours,
        theirs,
        [x],
        lambda layer: layer(rnn.pack_padded_sequence(x.to(device), [2, 5, 3], False, False)),
    )


def test_accelerate_keeps_the_objects_and_leaves_subclasses():
    class Own(torch.nn.GRU):
        pass

    model = torch.nn.ModuleList([torch.nn.LSTM(3, 4), torch.nn.Sequential(torch.nn.RNN(3, 4)), Own(3, 4)])
    before, names = list(model.parameters()), list(model.state_dict())
    assert accelerate(accelerate(model)) is model
    assert [type(model[0]), type(model[1][0]), type(model[2])] == [
        cellfuse.torch.LSTM,
        cellfuse.torch.RNN,
        Own,
    ]
    assert list(map(id, model.parameters())) == list(map(id, before)) and list(model.state_dict()) == names
    built = cellfuse.torch.RNN(3, 4, 2, "relu", bidirectional=True)
    assert isinstance(built, torch.nn.RNN) and (built.nonlinearity, built.num_layers) == ("relu", 2)
    with pytest.raises(InputError, match="module is a list"):
        accelerate([model])


def test_a_parametrised_layer_is_accelerated_and_its_copy_is_not():
    theirs, x = torch.nn.utils.parametrizations.weight_norm(twins()[1], "weight_hh_l0"), sequence()
    ours = accelerate(copy.deepcopy(theirs))
    assert is_fused(ours(x)[0]) and not is_fused(theirs(x)[0])
    assert_alike(ours, theirs, [x], lambda layer: layer(x))
    assert type(torch.nn.utils.parametrize.remove_parametrizations(ours, "weight_hh_l0")) is type(twins()[0])


@pytest.mark.parametrize("shape", [(5, 0, 3), (0, 5, 3)])
def test_a_batch_without_rows_gives_the_weights_zero_gradients(shape):
    x = sequence(*shape)
    h, layers = sequence(1, 0, 4), twins(batch_first=not shape[0])
    assert_alike(*layers, [x], lambda layer: layer(x))
    assert_alike(*layers, [x, h], lambda layer: layer(x, h))
    weight = sequence(3, 2)
    cellfuse.jit(lambda x, weight: (x @ weight).sum())(x, weight).backward()
    assert weight.grad.tolist() == [[0, 0]] * 3


def test_importing_cellfuse_does_not_import_pytorch():
    code = "import sys; from cellfuse import *; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_training_with_copies_follows_pytorch():
    ours, theirs = twins()
    models = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), theirs]
    for model in models:
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            for _ in range(2):  # gradients add up in place, so no two may share memory
                y, state = model(sequence())
                assert is_fused(y) == (model is not theirs)
                (y.relu_().sum() + state.sum()).backward()
            optimiser.step()
    for model in models[:2]:
        torch.testing.assert_close(model.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-4)


def test_computed_weights_get_their_gradients():
    ours, theirs = twins()
    for layer in (ours, theirs):
        torch.nn.utils.parametrizations.weight_norm(layer, "weight_hh_l0")
    assert_alike(ours, theirs, [], lambda layer: layer(sequence()))


def test_dropout_follows_the_generator_and_survives_checkpoints():
    from torch.utils.checkpoint import checkpoint

    (ours, theirs), x = twins("RNN", 3, 4, 2, dropout=0.5), sequence()

    def seeded(seed, call):
        torch.manual_seed(seed)
        return outcome(ours, [x], call)

    first = seeded(0, lambda layer: layer(x))
    assert not torch.equal(first[0], seeded(1, lambda layer: layer(x))[0])
    again = seeded(0, lambda layer: checkpoint(layer, x, use_reentrant=False))
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    torch.manual_seed(0)
    y, state = checkpoint(ours, x, use_reentrant=True)
    ((y * sequence(*y.shape)).sum() + (state * sequence(*state.shape)).sum()).backward()
    torch.testing.assert_close(x.grad, first[2])
    ours.dropout = theirs.dropout = 1.0
    assert_alike(ours, theirs, [x], lambda layer: layer(x))
    assert_alike(ours.eval(), theirs.eval(), [x], lambda layer: layer(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.thorough)])
def test_autocast_takes_narrow_input_and_stays_close(dtype):
    (ours, theirs), x = twins("RNN", 64, 64), sequence(4, 16, 64, dtype=dtype)
    with torch.autocast("cpu", dtype):
        actual = outcome(ours, [x], lambda layer: layer(x))
    for a, b in zip(actual, outcome(theirs, [x], lambda layer: layer(x.float())), strict=True):
        assert a.dtype == b.dtype and (a - b).abs().max() < 0.02 * b.abs().max()


def test_autocast_selects_the_precision(monkeypatch):
    asked = []
    monkeypatch.setattr(cellfuse.torch, "_compiled", lambda *key: lambda *_: asked.append(key[1]))
    for dtype, enabled in [(torch.bfloat16, True), (torch.float16, True), (torch.bfloat16, False)]:
        with torch.autocast("cpu", dtype, enabled):
            twins()[0](sequence())
    assert asked == ["bfloat16", "float16", None]


class Tagger(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x * 2)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.func.grad(lambda x: model(x).sum()),
        lambda model, x: lambda x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: lambda x: model.to("meta")(x.to("meta")).shape,
        pytest.param(lambda model, x: torch.export.export(model, (x,)).module(), marks=pytest.mark.thorough),
        pytest.param(
            lambda model, x: torch.export.export(model, (x,), strict=True).module(),
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_pytorch_sees_the_original_layer(transform):
    x = sequence().detach()
    torch.testing.assert_close(*(transform(Tagger(layer), x)(x + 1) for layer in twins()))


@pytest.mark.thorough
def test_torch_compile_runs_the_fused_code():
    (ours, theirs), x = twins(), sequence()
    assert is_fused(torch.compile(ours, backend="aot_eager")(x)[0])
    compiled = torch.compile(Tagger(ours), backend="aot_eager")
    assert_alike(compiled, Tagger(theirs), [x], lambda model: model(x))


def test_what_the_gradient_needs_is_kept_until_the_last_backward_pass():
    layer, x = twins("GRU")[0], sequence()
    y = layer(x)[0]
    held = [weakref.ref(a) for a in y.grad_fn.saved_tensors[-1].cellfuse_arrays if a is not None]
    first = torch.autograd.grad(y.sum(), x, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), first, rtol=0, atol=0)
    assert held and all(reference() is None for reference in held)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        y = layer(x)[0]
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), first, rtol=0, atol=0)


def test_a_second_derivative_is_refused():
    x = sequence()
    with pytest.raises(UnsupportedError, match="create_graph"):
        torch.autograd.grad(twins()[0](x)[0].sum(), x, create_graph=True)


def packed(rows, batch_sizes, order=None):
    order = order and torch.tensor(order)
    return rnn.PackedSequence(torch.zeros(rows, 3), torch.tensor(batch_sizes), order, order)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("GRU", [torch.zeros(5, 2, 4)], r"input is \[5, 2, 4\].*input_size, 3"),
        ("GRU", [torch.zeros(3)], r"input is \[3\]"),
        ("GRU", [torch.zeros(0, 2, 3)], "input has no steps"),
        ("GRU", [[1.0]], "input is a list"),
        ("GRU", [torch.zeros(5, 2, 3).double()], "input is float64, but the weights are float32"),
        ("GRU", [torch.zeros(5, 2, 3), torch.zeros(1, 1, 4)], r"hx is \[1, 1, 4\], but must be \[1, 2, 4\]"),
        ("GRU", [torch.zeros(5, 3), torch.zeros(1, 1, 4)], r"hx is .* must be \[1, 4\]"),
        ("LSTM", [torch.zeros(5, 2, 3), torch.zeros(1, 2, 4)], "hx must be a pair"),
        ("LSTM", [torch.zeros(5, 3), (torch.zeros(1, 4), torch.zeros(1, 5))], r"hx\[1\] is \[1, 5\]"),
        ("RNN", [packed(5, [2, 1, 2])], "one step of input"),
        ("RNN", [packed(5, [2, 1, 1])], "the sum of input.batch_sizes"),
        ("RNN", [packed(5, [2, 2, 1], [0, 2])], "input.unsorted_indices"),
    ],
)
def test_errors_name_the_argument(kind, arguments, message):
    with pytest.raises(InputError, match=message):
        twins(kind)[0](*arguments)


WORKER = """
import sys, torch, cellfuse
rank, folder = int(sys.argv[1]), sys.argv[2]
store = torch.distributed.FileStore(folder + "/store", 2)
torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
layer, x = torch.load(folder + "/given", weights_only=False)
model = torch.nn.parallel.DistributedDataParallel(layer)
optimiser = torch.optim.SGD(model.parameters(), 0.5)
for _ in range(3):
    optimiser.zero_grad()
    model(x.chunk(2, 1)[rank])[0].square().mean().backward()
    optimiser.step()
torch.save(layer.state_dict(), f"{folder}/{rank}")
torch.distributed.destroy_process_group()
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_agree_with_one(tmp_path):
    (ours, theirs), x = twins("LSTM"), sequence(5, 4, 3).detach()
    torch.save((ours, x), tmp_path / "given")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, n, tmp_path], env=environment) for n in "01"]
    try:
        assert [worker.wait(100) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for layer in (ours, theirs):
        optimiser = torch.optim.SGD(layer.parameters(), 0.5)
        for _ in range(3):
            optimiser.zero_grad()
            layer(x)[0].square().mean().backward()
            optimiser.step()
        for rank in "01":
            torch.testing.assert_close(torch.load(tmp_path / rank), layer.state_dict(), rtol=1e-4, atol=1e-5)
