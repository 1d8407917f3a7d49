"""The C++ kernels against torch in fp64, for each set of instructions that this CPU can run."""

import copy
import ctypes
import math
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example as hypothesis_example
from hypothesis import given, settings
from hypothesis import strategies as st

from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.generation import Request, generate
from mixtune_trainers.step.kernels import EAGER, activate
from mixtune_trainers.step.native import attention, library
from mixtune_trainers.step.native.kernels import native
from mixtune_trainers.step.native.library import Library
from mixtune_trainers.step.native.products import NativeProducts
from mixtune_trainers.step.packing import pack_examples
from mixtune_trainers.step.products import Weights
from mixtune_trainers.step.step import MicroBatch
from tests.support.models import ARCHITECTURES, VOCAB_SIZE, tiny_model
from tests.trainers.step.builds import FLAGS, each_build, needs_native
from tests.trainers.step.reference import assert_same, example, examples, plain_results, step_results, with_lora

CPU = torch.device("cpu")
pytestmark = needs_native


def random(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [fenced(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def fenced(tensor):
    """A copy that ends where its readable memory does, so that a kernel which reads on would crash."""
    size = math.ceil(tensor.nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
    whole = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    fence = ctypes.c_void_p(whole.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
    return whole[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def assert_near(found, expected, dtype, products=1):
    """Every value, against the size of the largest. Each of the `products` that lead to it may round."""
    tolerance = products * {torch.float32: 5e-6, torch.bfloat16: 1e-2}[dtype]
    for own, exact in zip(found, expected, strict=True):
        torch.testing.assert_close(own.double(), exact, rtol=0, atol=tolerance * max(exact.abs().max().item(), 1))


@each_build
@given(
    rows=st.integers(1, 110),
    columns=st.integers(1, 140),
    terms=st.lists(st.tuples(st.integers(1, 70), st.booleans(), st.booleans()), min_size=1, max_size=3),
)
@hypothesis_example(rows=1030, columns=70, terms=[(2100, False, True), (16, False, False)])
@hypothesis_example(rows=50, columns=1100, terms=[(1031, True, False), (513, True, True)])
@settings(max_examples=150)
def test_a_sum_of_products_of_any_shape_and_layout(flags, dtype, rows, columns, terms):
    def factor(height, width, transposed):
        return random(dtype, (width, height))[0].T if transposed else random(dtype, (height, width))[0]

    terms = [(factor(rows, depth, left), factor(depth, columns, right)) for depth, left, right in terms]
    products, (bias,), (total,) = (
        NativeProducts(Library(flags)),
        random(dtype, columns),
        random(torch.float32, (rows, columns)),
    )
    exact = [left.double() @ right.double() for left, right in terms]
    expected = [sum(exact) + bias, total + exact[0]]
    products.add(total, *terms[0])
    assert_near([products.sum(terms, bias), total], expected, dtype)


@each_build
def test_products_run_in_the_kernel_and_do_not_depend_on_the_threads(flags, dtype, threads):
    products, (left, right) = NativeProducts(Library(flags)), random(dtype, (200, 2100), (2100, 300))
    results = []
    with torch.profiler.profile() as profile:
        for count in (1, 2, 7):
            threads(count)
            results.append(products.sum([(left, right)]))
    assert all(torch.equal(results[0], other) for other in results)
    assert not any("mm" in event.key for event in profile.key_averages())


def test_factors_that_do_not_fit_are_refused_and_empty_ones_give_zeros():
    products = NativeProducts(Library(()))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        products.sum([(torch.ones(3, 4), torch.ones(6, 5))])
    assert torch.equal(products.sum([(torch.ones(3, 0), torch.ones(0, 5))]), torch.zeros(3, 5))


def linear_case(dtype, rows, inputs, sizes):
    """sizes: each layer's outputs, rank and whether it has a bias. Weights are in fp32, and lose nothing in `dtype`."""
    layers = []
    for number, (outputs, rank, has_bias) in enumerate(sizes):
        shapes = [(outputs, inputs), (outputs,), (rank or 1, inputs), (outputs, rank or 1)]
        tensors = random(torch.float32, *shapes * (number + 1))[-4:]  # Layers of one shape must differ.
        weight, bias, a, b = (fenced((one / one.numel() ** 0.25).to(dtype).float()) for one in tensors)
        layers.append(Weights(weight, bias if has_bias else None, *((a, b) if rank else (None, None))))
    x, *grads = random(dtype, (rows, inputs), *((rows, outputs) for outputs, _, _ in sizes))
    return x, grads, layers, [2.0 ** (number - 1) for number in range(len(layers))]


def linear_results(products, x, grads, layers, scales):
    outputs, low = products.outputs(x, layers, scales)
    grad_x, grad_low = products.input_gradient(grads, layers, scales)
    assert torch.equal(products.input_gradient(grads, layers, scales, False)[1], grad_low)
    needed = [Weights(*(one is not None for one in layer)) for layer in layers]
    of_weights = products.weight_gradients(grads, layers, scales, needed, x, low, grad_low)
    return [*outputs, grad_x, *(one for one in of_weights if one is not None)]


@each_build
@given(
    rows=st.integers(1, 110),
    inputs=st.sampled_from([2, 18, 33, 64, 90]),
    sizes=st.lists(
        st.tuples(st.sampled_from([2, 7, 16, 70, 130]), st.sampled_from([0, 2, 3, 16, 50]), st.booleans()),
        min_size=1,
        max_size=3,
    ),
)
@hypothesis_example(rows=1030, inputs=70, sizes=[(1100, 16, True), (600, 0, False), (1200, 4, False)])
@settings(max_examples=100)
def test_linear_layers_with_any_adapters_forward_and_backward(flags, dtype, rows, inputs, sizes):
    x, grads, layers, scales = linear_case(dtype, rows, inputs, sizes)
    found = linear_results(NativeProducts(Library(flags)), x, grads, layers, scales)

    x, outputs = x.double().requires_grad_(), []
    layers = [[None if one is None else one.double().requires_grad_() for one in layer] for layer in layers]
    for (weight, bias, a, b), scale in zip(layers, scales, strict=True):
        outputs.append(F.linear(x, weight if a is None else weight + scale * b @ a, bias))
    leaves = [x, *(one for layer in layers for one in layer if one is not None)]
    expected = [*outputs, *torch.autograd.grad(outputs, leaves, [grad.double() for grad in grads])]
    assert_near(found, expected, dtype, products=3)


@each_build
def test_linear_layers_take_one_call_a_pass_and_do_not_depend_on_the_threads(flags, dtype, threads, monkeypatch):
    case, calls, call = linear_case(dtype, 300, 200, [(600, 16, False), (200, 8, True)]), [], Library.call
    monkeypatch.setattr(Library, "call", lambda own, name, *rest: (calls.append(name), call(own, name, *rest)))
    results = []
    for count in (1, 2, 7):
        threads(count)
        results.append(linear_results(NativeProducts(Library(flags)), *case))
    assert all(all(map(torch.equal, results[0], other)) for other in results)
    assert calls == ["linear_outputs", "linear_input_gradient", "linear_input_gradient", "linear_weight_gradients"] * 3


def test_states_that_do_not_fit_their_layers_are_refused():
    products, (x, grads, layers, scales) = (
        NativeProducts(Library(())),
        linear_case(torch.float32, 4, 8, [(6, 2, False)]),
    )
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        products.outputs(x[:, :6], layers, scales)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        products.input_gradient([grads[0][:, :4]], layers, scales)


def attention_results(attend, inputs, grad):
    inputs = [one.detach().requires_grad_() for one in inputs]
    output = attend(*inputs)
    return [output, *torch.autograd.grad(output, inputs, grad.to(output.dtype))]


@each_build
@given(
    lengths=st.lists(st.tuples(st.integers(2, 150), st.integers(0, 150)), min_size=1, max_size=4),
    heads=st.sampled_from([(1, 1), (4, 2), (9, 3), (7, 1)]),
    dims=st.sampled_from([(2, 2), (8, 8), (24, 18), (64, 64), (80, 130)]),
)
@hypothesis_example(lengths=[(800, 0), (830, 790)], heads=(2, 1), dims=(16, 16))
@settings(max_examples=40)
def test_attention_over_examples_that_share_beginnings(flags, dtype, lengths, heads, dims):
    common = example(900, [1], seed=99).input_ids
    batch = [
        example(length, [length - 1], seed=seed, beginning=common[: min(shared, length)])
        for seed, (length, shared) in enumerate(lengths)
    ]
    pack = pack_examples(batch, CPU, trim=True)
    rows = sum(pack.segments.queries)
    visible = torch.zeros(rows, rows, dtype=torch.bool)
    for own in map(torch.from_numpy, pack.rows):
        visible[own[:, None], own] |= torch.ones(len(own), len(own), dtype=torch.bool).tril()
    shapes = [(heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1]), (heads[0], dims[1])]
    *inputs, grad = random(dtype, *((rows, *shape) for shape in shapes))

    def plain(*states):
        by_head = (one.transpose(0, 1) for one in states)
        return F.scaled_dot_product_attention(*by_head, visible, scale=0.2, enable_gqa=True).transpose(0, 1)

    found = attention_results(lambda *states: native(flags).attend(*states, pack.segments, 0.2), inputs, grad)
    assert_near(found, attention_results(plain, [one.double() for one in inputs], grad), dtype)


@each_build
def test_attention_does_not_depend_on_the_threads(flags, dtype, threads, monkeypatch):
    monkeypatch.setattr(attention, "_PAIRS_A_PART", 100)
    first = example(301, [300], seed=1)
    segments = pack_examples(
        [first, example(250, [249], seed=2, beginning=first.input_ids[:99])], CPU, trim=True
    ).segments
    *inputs, grad = random(dtype, *((sum(segments.queries), heads, 16) for heads in (4, 2, 2, 4)))
    results = []
    for count in (1, 3):
        threads(count)
        results.append(attention_results(lambda *states: native(flags).attend(*states, segments, 0.2), inputs, grad))
    assert all(map(torch.equal, *results))


@each_build
@pytest.mark.parametrize("width", [2, 14, 48, 2502])
def test_element_wise_kernels(flags, dtype, width):
    kernels, rows = native(flags), 70
    gate, up, grad, cos, sin = random(dtype, *[(rows, width)] * 3, (rows, 1, width), (rows, 1, width // 2))
    gate[:2, :2] = torch.tensor([[-200, 200], [-87.5, 0]])
    gain, labels = fenced(up[0].float()), torch.arange(rows) * 37 % width
    x, y, weight = (one.double().requires_grad_() for one in (gate, up, gain))

    for activation in ("silu", "gelu_tanh"):
        product = activate(x, activation) * y
        found = [kernels.gated(gate, up, activation), *kernels.gated_backward(fenced(grad), gate, up, activation)]
        assert_near(found, [product, *torch.autograd.grad(product, (x, y), grad.double()), product], dtype)

    normed, inverse_rms = kernels.norm(up, gain, 1e-2)
    exact = F.rms_norm(y, (width,), weight, 1e-2)
    found = [normed, *kernels.norm_backward(grad, up, gain, inverse_rms, True)]
    assert_near(found, [exact, *torch.autograd.grad(exact, (y, weight), grad.double())], dtype)

    for scale in (1.0, 0.25):
        losses = F.cross_entropy(x * scale, labels, reduction="none")
        found = kernels.cross_entropy(fenced(gate), labels, scale, None)
        assert_near(found, [losses, *torch.autograd.grad(losses.sum(), x)], dtype)

    states = fenced(torch.stack([up, grad], dim=1))
    assert_near([kernels.rotate(states, cos, sin)], [EAGER.rotate(states.double(), cos, sin)], dtype)


@pytest.mark.parametrize("flags", [(), FLAGS], ids=["avx2", "own"])
def test_the_activation_is_exact_to_rounding(flags):
    gate = torch.linspace(-20, 20, 100_001)[None]
    found = native(flags).gated(gate, torch.ones_like(gate), "silu").double()
    assert ((found - F.silu(gate.double())).abs() <= (4e-7 + 8e-8 * gate.neg().relu()) * found.abs()).all()


@each_build
@pytest.mark.parametrize("spoiled", [math.nan, math.inf])
def test_a_value_that_is_not_finite_reaches_the_loss_and_no_other_example(flags, dtype, spoiled):
    kernels, (logits, states) = native(flags), random(dtype, (2, 50), (9, 1, 8))
    logits[0, 20] = states[1, 0, 3] = spoiled
    assert kernels.cross_entropy(logits, torch.tensor([1, 1]), 1.0, None)[0].isfinite().tolist() == [False, True]
    segments = pack_examples([example(4, [3], seed=1), example(5, [4], seed=2)], CPU).segments
    finite = kernels.attend(states, states, states, segments, 1.0).isfinite().all(2)[:, 0]
    assert not finite[1:4].any()
    assert finite[4:].all()


def test_a_label_outside_the_vocabulary_is_refused():
    with pytest.raises(RuntimeError, match="out of bounds"):
        native(()).cross_entropy(torch.ones(2, 5), torch.tensor([1, 5]), 1.0, None)


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("arch", [one for one in ARCHITECTURES if one != "bitnet"])
def test_a_compiled_step_gives_the_gradients_of_plain_transformers(arch, method):
    model = tiny_model(arch)
    if method == "lora":
        model = with_lora(model, **({"target_modules": ["q_b_proj", "kv_proj"]} if arch == "deepseek_v4" else {}))
    step = build_step(
        copy.deepcopy(model), dtype=torch.float32, compile=True, activation_checkpointing=method == "lora"
    )
    assert step.settings.kernels is native(FLAGS)
    assert_same(step_results(step.eval(), examples(), []), plain_results(model, examples()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_compiled_step_in_half_precision_is_near_the_eager_one(dtype):
    model = with_lora(tiny_model().to(dtype))
    found, expected = (
        build_step(copy.deepcopy(model), dtype=dtype, compile=compile).eval()(MicroBatch(examples())).log_probs
        for compile in (True, False)
    )
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.05)


def test_a_compiled_step_gives_the_same_answers():
    model, requests = with_lora(tiny_model(attention_bias=True)), [Request([5, 6, 7], 6), Request([9] * 20, 4)]
    steps = (build_step(copy.deepcopy(model), dtype=torch.float32, compile=one).eval() for one in (True, False))
    found, expected = (list(generate(step, requests, (), VOCAB_SIZE)) for step in steps)
    assert found == expected


@pytest.fixture
def small_sources(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    (tmp_path / "one.cpp").write_text("int one = 1;\n")
    return tmp_path


def test_the_library_is_built_once_for_its_sources_and_flags(small_sources, monkeypatch):
    with ThreadPoolExecutor() as workers:
        list(workers.map(Library, [()] * 3))
    assert len(list((small_sources / "a cache/mixtune/kernels").iterdir())) == 1
    monkeypatch.setenv("CXX", "no-such-compiler")
    Library(())
    with pytest.raises(NotImplementedError, match=r"no C\+\+ compiler"):
        Library(("-mavx512f",))
    (small_sources / "one.cpp").write_text("int one = 2;\n")
    with pytest.raises(NotImplementedError, match=r"no C\+\+ compiler"):
        Library(())


def test_a_failed_build_names_its_first_error_and_leaves_nothing(small_sources):
    (small_sources / "one.cpp").write_text("int one = two;\n")
    with pytest.raises(RuntimeError, match=r"one\.cpp:1:11: error"):
        Library(())
    assert not list((small_sources / "a cache/mixtune/kernels").iterdir())
