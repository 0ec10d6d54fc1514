"""The graphs of many schemes in onnxruntime, against the oracle.

An export takes seconds, so these graphs are built with no exporter, for inputs of any shape.
"""

import numpy as np
import onnx
import pytest

from oracle import codebook_samples, samples
from oracle.bits import assert_same
from oracle.codebooks import CODEBOOK_MODES, CODEBOOKS
from oracle.formats import DETERMINISTIC_MODES, NAMED, PRESETS, RULES, Integer, Recipe
from oracle.precision import BFLOAT16, DTYPES, narrow
from oracle.schemes import quantize
from roundel import Scheme
from roundel.torch._operators.onnx.graph import Graph, Type, Value
from roundel.torch._operators.onnx.schemes import round_to_scheme
from support.onnx_runs import deterministic, run, sessions
from support.sweeps import swept


def build(scheme, dtype):
    nodes = []

    def emit(operator, *inputs, **attributes):
        if operator == "Constant":
            attributes["value"] = onnx.numpy_helper.from_array(attributes["value"])
        nodes.append(onnx.helper.make_node(operator, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    y = round_to_scheme(Value(Graph(emit, 18), "x"), Type(code), scheme).handle
    ends = [[onnx.helper.make_tensor_value_info(name, code, None)] for name in ("x", y)]
    graph = onnx.helper.make_graph(nodes, "round", *ends)
    return onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 18)]
    ).SerializeToString()


def check(recipe, *inputs):
    expected = [quantize(recipe, x).values(x.dtype) for x in inputs]
    for session in sessions(build(Scheme(str(recipe)), inputs[0].dtype)):
        for x, y in zip(inputs, expected, strict=True):
            assert_same(run(session, x)[0], y, f"{recipe} on {x.dtype}{list(x.shape)}", x)


@pytest.mark.parametrize("name", NAMED)
def test_named_formats_in_every_mode(rng, name):
    for mode in DETERMINISTIC_MODES:
        element = NAMED[name].element
        recipe = Recipe(element, mode, samples.pick(rng, *element.overflow_rules))
        check(recipe, samples.edges(rng, element, samples.pick(rng, *DTYPES), 256))


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
def test_every_16_bit_input(dtype):
    scaled = Recipe(Integer(12), scale=float(np.float32(0.3)), zero_point=5)
    for recipe in NAMED["e4m3"], NAMED["e8m0"], NAMED["fp16"], scaled, PRESETS["nvfp4"]:
        check(recipe, samples.every_16_bit(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_unscaled_schemes(rng, dtype):
    for _ in range(30):
        element = samples.pick(rng, samples.random_float, samples.random_fixed)(rng)
        recipe = deterministic(samples.random_unscaled, rng, element)
        if isinstance(element, Integer) and rng.random() < 0.2:
            recipe = Recipe(Integer(element.bits, fl=element.fl, clamp=False), recipe.rounding)
        check(recipe, samples.edges(rng, element, dtype, 128))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_fixed_scales(rng, dtype):
    for _ in range(25):
        recipe = deterministic(samples.random_fixed_scale, rng)
        with np.errstate(all="ignore"):
            near = samples.edges(rng, recipe.element, np.float64, 128) * recipe.scale
        check(recipe, np.concatenate([narrow(near, dtype), samples.any_bits(rng, 256, dtype)]))


@pytest.mark.parametrize("dtype", swept(DTYPES, keep=DTYPES[:1]), ids=str)
@pytest.mark.parametrize("levels", [1, 2])
def test_random_computed_scales(rng, dtype, levels):
    for _ in range(15):
        shape = samples.random_shape(rng)
        recipe = deterministic(samples.random_computed_scale, rng, shape, levels)
        check(recipe, *(samples.hostile(rng, shape, dtype, recipe.group) for _ in range(4)))


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_past_both_ends_of_its_scale_format(rule):
    element = Integer(4, signed=rule != "range")
    recipe = Recipe(element, scale=rule, group="row", scale_format=NAMED["e4m3"])
    sizes = np.outer(2.0 ** np.arange(-14, 16), 1 + np.arange(16) / 16).ravel()
    check(recipe, np.outer(sizes, [1, -0.3, 0.6]).astype(np.float32))


@pytest.mark.parametrize("name", PRESETS)
def test_presets_on_any_shape(rng, name):
    recipe = PRESETS[name]
    shapes = [(), (1,), (0, 32), (3, 0), (5, 64), (2, 3, 77), (40, 33)]
    for dtype in DTYPES:
        check(recipe, *(samples.hostile(rng, shape, dtype, recipe.group) for shape in shapes))


@pytest.mark.parametrize("group", ["tensor", "row", "axis0", "axis-2", "5", "flat7", "2x3"])
def test_groups_take_their_first_largest_value(rng, group):
    recipe = Recipe(Integer(4), scale="signed_max", group=group)
    shapes = [(3, 5, 7), (4, 6), (0, 3), (2, 0, 4)]
    check(recipe, *(rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes))


@pytest.mark.parametrize("mode", [mode for mode in CODEBOOK_MODES if mode != "stochastic"])
def test_codebooks_at_their_thresholds(rng, mode):
    tables = [recipe.element for recipe in CODEBOOKS.values()]
    tables += [codebook_samples.random_table(rng, kind) for kind in codebook_samples.KINDS]
    for table in tables:
        check(Recipe(table, mode), codebook_samples.edges(rng, table, samples.pick(rng, *DTYPES)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scaled_codebooks(rng, dtype):
    for _ in range(8):
        shape = samples.random_shape(rng)
        recipe = deterministic(codebook_samples.random_scaled, rng, shape)
        check(recipe, *(samples.hostile(rng, shape, dtype, recipe.group) for _ in range(4)))


def test_a_wide_product_is_rounded_once():
    code, significand = 4165782733, 8388613
    exact = code * significand
    assert int(np.float32(float(exact))) < exact - 2**30, "float64 must round the product to a tie"
    recipe = Recipe(Integer(32, signed=False), scale=significand / 2**23, zero_point=code)
    check(recipe, np.float32([-np.inf]))


def test_a_divisor_next_to_one_is_kept(rng):
    recipe = Recipe(Integer(26, fl=25), scale="absmax", group="row")
    check(recipe, rng.standard_normal((500, 3)))
