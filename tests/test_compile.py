"""torch.compile, with Inductor as it is and with our backend."""

import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from model_helpers import FORMATS
from reference import assert_product
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.profiler import profile

import torch_gemm
from torch_gemm.compiler.linear_node import LinearNode
from torch_gemm.ops import registry

ops = torch.ops.fastgemm


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Captured(BaseException):
    """Ends a compilation before the C++ compiler, which takes most of its time."""


def describe(graph):
    """The products of a graph, and how often each kind occurs."""

    def name(node):
        if node.target is ops.linear_shared.default:
            return f"shared({','.join(activation or '-' for activation in node.args[5])})"
        steps = [str(node.target.overloadpacket).removeprefix("fastgemm.")]
        if layer := LinearNode.of(node):
            steps += [layer.activation, layer.residual and "residual"]
        return "+".join(filter(None, steps))

    products = [n for n in graph.nodes if any(op in str(n.target) for op in ("mm.", "linear"))]
    products = [node for node in products if node.target is not ops._decode.default]
    return " ".join(f"{count}x{kind}" for kind, count in Counter(map(name, products)).items())


def rewritten(function, *inputs, run=True, dynamic=None, **options):
    """The products in the graph that Inductor is given, and the compiled function's result."""
    graphs = []

    def capture(graph):
        graph.lint()
        graphs.append(describe(graph))
        if not run:
            raise Captured

    torch.compiler.reset()
    options["post_grad_custom_post_pass"] = capture
    compiled = torch.compile(
        function, backend="fastgemm", fullgraph=True, dynamic=dynamic, options=options
    )
    try:
        with torch.no_grad():
            result = compiled(*inputs)
    except Captured:
        result = None
    return graphs[0], result


def products_run(call):
    with profile() as profiled:
        call()
    names = {event.name for event in profiled.events()}
    return {name for name in names if name.endswith("mm") or "::linear" in name}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(128, 96), nn.Linear(96, 128)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


@pytest.mark.parametrize("backend", ["inductor", "fastgemm"])
@pytest.mark.parametrize("weight_dtype", FORMATS)
def test_converted_models_compile_once_and_see_loads(weight_dtype, backend):
    model = torch_gemm.convert(Block(), weight_dtype=weight_dtype)
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for batch in (5, 2, 33):
        x = torch.randn(batch, 3, 128, requires_grad=True)
        torch._dynamo.mark_dynamic(x, 0)
        inputs = [x, *(p for p in model.parameters() if p.requires_grad)]
        outcomes = [(y := f(x), *torch.autograd.grad(y, inputs, x)) for f in (compiled, model)]
        torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-5)
        model.load_state_dict({key: -0.5 * value for key, value in model.state_dict().items()})
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["inductor", "fastgemm"])
def test_wrappers_compile_with_the_strides_they_have_in_eager(backend):
    def function(a, b, c, out):
        torch_gemm.addmm(out, a.detach(), b.detach(), beta=0.5, out=out)
        mixed = torch_gemm.mm(a, b.half(), precision="high"), torch_gemm.addmm(c, a, b, alpha=2)
        return *mixed, torch_gemm.bmm(a[None], b[None]), torch_gemm.linear(a, b.T, c)

    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    inputs = [torch.randn(shape).requires_grad_() for shape in ((5, 9), (9, 7), (7,))]
    outcomes = []
    for f in (compiled, function):
        results = f(*inputs, out := torch.ones(5, 7))
        outcomes.append((out, *results, *torch.autograd.grad(results, inputs, results)))
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-3, check_stride=True)


def test_a_stock_model_trains_on_our_ops(device):
    model, x = Block().to(device), torch.randn(6, 128, device=device, requires_grad=True)
    compiled = torch.compile(model, backend="fastgemm", fullgraph=True)
    inputs = x, *model.parameters()
    got, want = ((y := f(x), *torch.autograd.grad(y, inputs, x)) for f in (compiled, model))
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)
    ran = products_run(lambda: compiled(x).sum().backward())
    assert {"fastgemm::linear", "fastgemm::mm"} <= ran
    assert device == "cuda" or all(name.startswith("fastgemm::") for name in ran)


def test_high_precision_is_by_request_and_reaches_backward():
    def precisions(**options):
        seen = set()

        def capture(graph):
            seen.add(
                frozenset(layer.precision for layer in map(LinearNode.of, graph.nodes) if layer)
            )

        model = torch_gemm.convert(Block(), filter=lambda name, _: name == "up")
        options["post_grad_custom_post_pass"] = capture
        compiled = torch.compile(model, backend="fastgemm", options=options)
        compiled(torch.randn(6, 128, requires_grad=True)).sum().backward()
        return seen

    assert precisions() == {frozenset(["highest"])}
    assert precisions(precision="high") == {frozenset(["high"])}


def test_bad_options_are_named():
    for options, cause in (({"precision": "low"}, "not 'low'"), ({"precison": 1}, "precison")):
        with pytest.raises(RuntimeError, match=cause):
            torch.compile(torch.mm, backend="fastgemm", options=options)(*torch.randn(2, 3, 3))


def new_gelu(y):
    return 0.5 * y * (1.0 + torch.tanh((2 / torch.pi) ** 0.5 * (y + 0.044715 * torch.pow(y, 3.0))))


SPELLINGS = {
    "relu": [F.relu, lambda y: y.clamp(min=0)],
    "relu6": [F.relu6, lambda y: y.relu().clamp(max=6)],
    "gelu": [F.gelu, lambda y: y * 0.5 * (1.0 + torch.erf(y / 2**0.5))],
    "gelu_tanh": [
        nn.GELU("tanh"),
        new_gelu,
        lambda y: y * 0.5 * (1.0 + torch.tanh(0.79788456 * y * (1 + 0.044715 * y * y))),
    ],
    "silu": [F.silu, lambda y: y * y.sigmoid()],
}


@pytest.mark.parametrize("activation", SPELLINGS)
def test_an_activation_is_fused_however_it_is_spelled(activation):
    x, weight, bias = 3 * torch.randn(2, 5, 24), torch.randn(20, 24), torch.randn(20)
    residual = torch.randn(2, 1, 20)
    torch._dynamo.mark_dynamic(x, 1)
    for spelling in SPELLINGS[activation]:

        def layer(x, spelling=spelling):
            return residual + F.dropout(spelling(x @ weight.T + bias), training=False)

        products, result = rewritten(layer, x)
        assert products == f"1xlinear+{activation}+residual"
        assert_product(result, x, weight.T, c=bias, activation=activation, residual=residual)


# What follows a product y, and the products that are left. `r` has the shape of y.
NEAR_MISSES = {
    "a floor above zero": (lambda y, r: y.clamp(min=1e-12), "1xmm"),
    "a far ceiling": (lambda y, r: y.relu().clamp(max=1e30) * r, "1xlinear+relu"),
    "quick gelu": (lambda y, r: y * torch.sigmoid(1.702 * y), "1xmm"),
    "a gate from elsewhere": (lambda y, r: y * r.sigmoid(), "1xmm"),
    "the input is needed too": (lambda y, r: (y.relu(), y), "1xmm"),
    "a step is needed too": (lambda y, r: (y * (s := y.sigmoid()), s), "1xmm"),
    "a scaled residual": (lambda y, r: torch.add(y, r, alpha=2), "1xmm"),
    "a wider residual": (lambda y, r: y + r.double(), "1xmm"),
    "an integer residual": (lambda y, r: y + r.long(), "1xmm"),
    "a larger residual": (lambda y, r: y + r.expand(3, 4, 6), "1xmm"),
    "other columns": (lambda y, r: y.view(6, 4) + r.view(6, 4), "1xmm"),
    "a transpose": (lambda y, r: y.T + r.T, "1xmm"),
    "itself": (lambda y, r: y + y, "1xmm"),
    "activation after residual": (lambda y, r: (y + r).relu(), "1xlinear+relu"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_only_what_is_equal_is_fused(name):
    follow, expected = NEAR_MISSES[name]
    inputs = torch.randn(4, 20), torch.randn(20, 6), torch.randn(4, 6)
    products, _ = rewritten(lambda a, b, r: follow(a @ b, r), *inputs, run=False)
    assert products == expected


@pytest.mark.parametrize("dynamic", [False, True])
def test_fusion_through_views_gives_eager_results(dynamic):
    def function(a, b, r):
        heads = (a @ b).view(2, 2, 2, -1).relu()
        halves = ((a + 1) @ b).unflatten(0, (-1, 2)) + r[:2]
        return heads, halves, torch.addmm(r, a + 2, b).view(2, 2, -1) + r[:2], r.T.clone().T + a @ b

    inputs = torch.randn(4, 20), torch.randn(20, 6), torch.randn(4, 6)
    products, result = rewritten(function, *inputs, dynamic=dynamic)
    assert "relu" in products and "residual" in products
    torch.testing.assert_close(result, function(*inputs), rtol=1e-5, atol=1e-5, check_stride=True)


@pytest.mark.parametrize("convert", [False, True])
def test_the_number_of_rows_may_depend_on_the_data(convert):
    model = torch_gemm.convert(Block(), weight_dtype=None) if convert else Block()

    def expert(x):
        return model(x[x[:, 0] > 0])

    x = torch.randn(9, 128, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(expert, backend="fastgemm", fullgraph=True)
        inputs = x, model.up.weight
        got, want = ((y := f(x), *torch.autograd.grad(y, inputs, y)) for f in (compiled, expert))
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)


def test_other_dtypes_stay_on_aten():
    for dtype in (torch.float64, torch.int64, torch.complex64):
        a = torch.ones(20, 20, dtype=dtype)
        assert rewritten(lambda a: a @ a, a, run=False)[0] == "1xaten.mm"


def test_products_of_one_input_are_joined_without_copying_a_weight():
    layers = nn.ModuleList(nn.Linear(256, 64 + 16 * index) for index in range(6))
    torch_gemm.convert(layers, filter=lambda name, _: name in ("1", "5"))

    def function(x):
        first, *others = (layer(x) for layer in layers)
        return first.relu(), *others, x @ x.mT

    x = torch.randn(1, 2, 256)
    products, result = rewritten(function, x)
    assert_expected_inline(products, """1xshared(-,-) 1xshared(relu,-,-,-) 1xbmm""")
    torch.testing.assert_close(result, function(x))

    compiled = torch.compile(function, backend="fastgemm")
    with torch.no_grad():
        compiled(x)
        with profile(profile_memory=True) as profiled:
            compiled(x)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profiled.events())
    assert 0 < allocated < layers[0].weight.numel()


def test_a_product_that_needs_another_is_not_joined_with_it():
    def function(x, weight):
        return x @ (x @ weight).T

    inputs = torch.randn(4, 20), torch.randn(20, 20)
    products, result = rewritten(function, *inputs)
    assert products == "2xmm"
    torch.testing.assert_close(result, function(*inputs), rtol=1e-5, atol=1e-4)


def test_autocast_layers_are_fused_and_joined():
    first, second = nn.Linear(32, 24), nn.Linear(32, 24)
    with torch.autocast("cpu"):
        products, _ = rewritten(
            lambda x: F.silu(first(x)) * second(x), torch.randn(2, 3, 32), run=False
        )
    assert products == "1xshared(silu,-)"


def test_freezing_leaves_the_products_to_us():
    model, x = Block().eval(), torch.randn(6, 128)
    with config.patch(freezing=True):
        products, result = rewritten(model, x)
    assert products == "1xlinear+relu 1xlinear+residual"
    torch.testing.assert_close(result, model(x))


def test_inference_skips_the_python_autograd_kernels(monkeypatch):
    model, x = Block(), torch.randn(6, 128)
    compiled, calls = torch.compile(model, backend="fastgemm"), []
    with torch.no_grad():
        compiled(x)
        monkeypatch.setattr(registry, "is_transforming", lambda: calls.append(1))
        compiled(x)
        assert not calls
        torch_gemm.linear(x, model.up.weight)
        assert calls


def test_gradients_flow_where_the_graph_itself_enables_them():
    def function(a):
        with torch.enable_grad():
            return a @ a

    a = torch.randn(20, 20, requires_grad=True)
    with torch.no_grad():
        result = torch.compile(function, backend="fastgemm", fullgraph=True)(a)
    got, want = (torch.autograd.grad(y, a, a) for y in (result, function(a)))
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4)


def test_the_cache_works_and_tells_backends_and_precisions_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x, settings = Block(), torch.randn(6, 128), config.get_config_copy()

    def is_cached(backend="fastgemm", **options):
        torch.compiler.reset()
        counters.clear()
        with torch.no_grad():
            torch.compile(model.up, backend=backend, options=options)(x)
        return counters["inductor"]["fxgraph_cache_hit"] > 0

    assert [is_cached(), is_cached()] == [False, True]
    assert [is_cached(precision="high"), is_cached(precision="high")] == [False, True]
    assert not is_cached("inductor")
    assert config.get_config_copy() == settings


def test_a_users_own_pass_still_runs():
    class Own(CustomGraphPass):
        seen = ""

        def __call__(self, graph):
            Own.seen = describe(graph)

        def uuid(self):
            return None

    a = torch.randn(20, 20)
    products, _ = rewritten(lambda a: a @ a, a, run=False, post_grad_custom_pre_pass=Own())
    assert (Own.seen, products) == ("1xaten.mm", "1xmm")


def test_attention_moves_to_our_kernel_unless_it_needs_a_gradient():
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)

    compiled = torch.compile(attend, backend="fastgemm", fullgraph=True)
    for needs_gradient in (False, True):
        query, key = (
            torch.randn(2, 4, 9, 16, requires_grad=needs_gradient),
            torch.randn(2, 2, 9, 16),
        )
        compiled(query, key)
        with profile() as recorded:
            got = compiled(query, key)
        ran = {
            event.name.split("::")[0] for event in recorded.events() if "attention" in event.name
        }
        assert ran == {"aten" if needs_gradient else "fastgemm"}
        want = attend(query.double(), key.double())
        torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=1e-5)


def attention_masks():
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    return [(None, None), (causal, None), (None, padding), (causal, padding)]


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_a_stock_encoder_layer_runs_on_our_ops(activation, norm_first):
    options = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    layer, x = nn.TransformerEncoderLayer(32, 4, 48, **options).eval(), torch.randn(2, 5, 32)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)

    def function(x, masks):
        return [layer(x, *pair) for pair in masks]

    products, result = rewritten(function, x, attention_masks())
    assert f"4xlinear+{activation}" in products and "aten" not in products
    with torch.no_grad():
        torch.testing.assert_close(result, function(x, attention_masks()), rtol=1e-5, atol=1e-5)


def hugging_face(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 125, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    own = {
        "bert": {"intermediate_size": 128},
        "gpt2": {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0},
        "llama": {"intermediate_size": 128, "use_cache": False},
        "t5": {"d_ff": 128, "d_kv": 32, "feed_forward_proj": "gated-gelu"},
    }
    build = {
        "bert": transformers.AutoModel,
        "t5": transformers.AutoModelForTextEncoding,
    }.get(name, transformers.AutoModelForCausalLM)
    return build.from_config(transformers.AutoConfig.for_model(name, **sizes, **own[name])).eval()


def test_hugging_face_models_are_fused():
    lines = []
    for name in ("bert", "gpt2", "llama", "t5"):
        for label, weight_dtype in (("stock", 0), ("fp16", torch.float16), ("int16", torch.int16)):
            model = hugging_face(name)
            if weight_dtype:
                torch_gemm.convert(model, weight_dtype=weight_dtype)
            products, _ = rewritten(model, torch.randint(96, (2, 9)), run=False)
            lines.append(f"{name} {label}: {products.replace('linear_', '')}")
    assert_expected_inline(
        "\n".join(lines),
        """\
bert stock: 1xshared(-,-,-) 1x_attention 2xlinear+residual 1xlinear+gelu 1xaddmm
bert fp16: 1xshared(-,-,-) 1x_attention 2xstored+residual 1xstored+gelu 1xstored
bert int16: 1xshared(-,-,-) 1x_attention 2xstored+residual 1xstored+gelu 1xstored
gpt2 stock: 1xaddmm 1x_attention 2xlinear+residual 1xlinear+gelu_tanh 1xmm
gpt2 fp16: 2xstored 1x_attention 2xstored+residual 1xstored+gelu_tanh
gpt2 int16: 2xstored 1x_attention 2xstored+residual 1xstored+gelu_tanh
llama stock: 1xshared(-,-,-) 1x_attention 2xlinear+residual 1xshared(silu,-) 1xmm
llama fp16: 1xshared(-,-,-) 1x_attention 2xstored+residual 1xshared(silu,-) 1xstored
llama int16: 1xshared(-,-,-) 1x_attention 2xstored+residual 1xshared(silu,-) 1xstored
t5 stock: 1xshared(-,-,-) 1x_attention 2xlinear+residual 1xshared(gelu_tanh,-)
t5 fp16: 1xshared(-,-,-) 1x_attention 2xstored+residual 1xshared(gelu_tanh,-)
t5 int16: 1xshared(-,-,-) 1x_attention 2xstored+residual 1xshared(gelu_tanh,-)""",
    )


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_hugging_face_models_give_eager_results(name):
    model = torch_gemm.convert(hugging_face(name))
    compiled = torch.compile(model, backend="fastgemm", fullgraph=True, dynamic=True)
    for shape in ((2, 9), (3, 5)):
        tokens = torch.randint(96, shape)
        with torch.inference_mode():
            torch.testing.assert_close(compiled(tokens)[0], model(tokens)[0], rtol=0, atol=1e-5)


def test_the_backend_needs_no_import_and_importing_loads_no_compiler():
    def run(script):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-c", script], check=True, env=environment)

    run(
        "import sys, threading, torch_gemm\n"
        "slow = {'torch._dynamo', 'torch._inductor', 'torch.distributed.tensor'}\n"
        "assert not slow & set(sys.modules) and threading.active_count() == 1"
    )
    run(
        "import torch\n"
        "a = torch.ones(20, 20)\n"
        "assert torch.compile(lambda a: a @ a, backend='fastgemm')(a).eq(20).all()"
    )
