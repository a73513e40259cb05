"""Every operator of `compat` that writes either does so, or says why it cannot."""

import copy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.errors import TraceContextError
from numpy.testing import assert_array_equal

from npujax import compat
from npujax._ascend.common.out import written_names
from tests.helpers import assert_near, bits, f64, normal, quick_and_slow
from tests.ops.table import ASCEND, WORKED

WRITERS = [name for name in compat.__all__ if written_names(getattr(compat, name))]
each_writer = pytest.mark.parametrize(
    "name", quick_and_slow(WRITERS, "npu_bert_apply_adam", "embedding_renorm_")
)
THROWN_AWAY = r"is a jax\.Array, which \w+ cannot write .* jax\.new_ref, or use assignment"


def call_of(name):
    """The operator with all that it only reads, and NumPy arrays for it to write."""
    f = getattr(compat, name)
    if name in ASCEND:
        arguments = ASCEND[name].arguments([np.array(a) for a in ASCEND[name].arrays()])
        if written_names(f) == ["out"]:
            arguments["out"] = [abs(normal(seed, (3, 5))) for seed in range(3)]
    else:
        arguments = next(row for row in WORKED if row.name == name).arguments()
    targets = {key: arguments.pop(key) for key in written_names(f)}
    return partial(f, **arguments), targets


def written_by(f, targets):
    targets = copy.deepcopy(targets)
    f(**targets)
    return jax.tree.leaves(targets)


def assert_unwritten(given, targets):
    for now, before in zip(*map(jax.tree.leaves, (given, targets)), strict=True):
        assert_array_equal(bits(now[...]), bits(before))


@each_writer
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_throwing_away_the_result_for_jax_arrays_is_refused(name, wrap):
    f, targets = call_of(name)

    def literal_port(targets):
        f(**targets)

    with pytest.raises(TypeError, match=THROWN_AWAY):
        wrap(literal_port)(jax.tree.map(jnp.array, targets))


@each_writer
@pytest.mark.parametrize("hold", [np.array, jax.new_ref, nnx.Param])
def test_beside_one_jax_array_nothing_else_is_written(name, hold):
    f, targets = call_of(name)
    leaves, tree = jax.tree.flatten(targets)
    for immutable in range(len(leaves)):
        held = [hold(jnp.array(leaf)) for leaf in leaves]
        held[immutable] = jnp.array(leaves[immutable])
        with pytest.raises(TypeError, match=THROWN_AWAY):
            f(**tree.unflatten(held))
        assert_unwritten(held, leaves)


TABLE = jnp.array([[3.0, 4.0]])
RENORM = "compat.embedding_renorm_(TABLE, [0], 1, 2)"
MANY_NAMES = "".join(f"name{i} = {i}.5\n" for i in range(300))  # Their numbers take two bytes.
STATEMENTS = {
    "alone": RENORM,
    "in a loop": f"for _ in range(2):\n    {RENORM}",
    "in a branch": f"{RENORM} if TABLE.size else None\nprint()",
    "after a condition": f"TABLE.size and {RENORM}",
    "in a long program": MANY_NAMES + RENORM,
    "over several lines": RENORM.replace("(", "(\n"),
    "with unpacked arguments": "compat.embedding_renorm_(*[TABLE, [0]], max_norm=1, norm_type=2)",
    "through partial": "partial(compat.embedding_renorm_, TABLE, [0], 1)(2)",
    "beside a method": "compat.embedding_renorm_(TABLE, [0], {}.update() or 1, 2)",
}
USES = {
    "assigned": f"kept = [{RENORM}]",
    "named": f"table = {RENORM}\nkept = [table]",
    "in a long program": f"{MANY_NAMES}table = {RENORM}\nkept = [table]",
    "in a branch": f"table = {RENORM} if TABLE.size else None\nkept = [table]",
    "returned": f"kept = [(lambda: {RENORM})()]",
    "passed on": f"kept.append({RENORM})",
    "in a comprehension": f"kept = [{RENORM} for _ in range(1)]",
    "through map": "kept.extend(map(compat.embedding_renorm_, [TABLE], [[0]], [1], [2]))",
    "with an attribute read": f"kept.append({RENORM}.T.T)",
}


def kept_by(program, in_a_function):
    if in_a_function:
        body = f"kept = []\n{program}\nreturn kept".replace("\n", "\n    ")
        program = f"def main():\n    {body}\nkept = main()"
    names = {"compat": compat, "partial": partial, "TABLE": TABLE, "kept": []}
    exec(program, names)
    return names["kept"]


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize("name", STATEMENTS)
def test_each_kind_of_statement_is_refused(name, in_a_function):
    with pytest.raises(TypeError, match=f"^input {THROWN_AWAY}"):
        kept_by(STATEMENTS[name], in_a_function)


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize("name", USES)
def test_each_use_of_the_result_is_allowed(name, in_a_function):
    assert_near(kept_by(USES[name], in_a_function), [np.array([[0.6, 0.8]])])


def test_a_call_is_judged_alike_once_python_has_specialized_it():
    refusals = 0
    for _ in range(100):
        table = compat.embedding_renorm_(TABLE, [0], 1, 2)
        try:
            compat.embedding_renorm_(table, [0], 1, 2)
        except TypeError:
            refusals += 1
    assert refusals == 100


STAGING = {
    "jit": lambda f: jax.jit(f)(),
    "scan": lambda f: jax.lax.scan(lambda *_: (f(), None), None, length=2),
    "cond": lambda f: jax.lax.cond(False, f, lambda: None),
    "vmap in jit": lambda f: jax.jit(jax.vmap(f, axis_size=2, in_axes=None))(),
}


@each_writer
@pytest.mark.parametrize("staging", STAGING)
@pytest.mark.usefixtures("formula_or_kernel")
def test_numpy_is_not_written_while_a_program_is_traced(name, staging):
    f, targets = call_of(name)
    given = copy.deepcopy(targets)

    def with_constants():
        f(**given)

    with pytest.raises(TypeError, match="is a NumPy array, which cannot be written under jit"):
        STAGING[staging](with_constants)
    assert_unwritten(given, targets)


def test_under_grad_alone_a_constant_numpy_table_is_written_at_each_call():
    table = np.array([[3, 4]], np.float32)

    def loss(x):
        compat.embedding_renorm_(table, [0], np.linalg.norm(table) / 2, 2)
        return x

    assert [jax.grad(loss)(1.0) for _ in range(2)] == [1, 1]
    assert_near(table, np.array([[0.75, 1]]))


def test_amsgrads_maximum_is_only_read_and_so_may_be_numpy_under_jit():
    f, targets = call_of("npu_apply_adam_w")
    assert isinstance(f.keywords["max_grad_norm"], np.ndarray) and f.keywords["amsgrad"]
    assert_near(jax.jit(f)(**targets), list(map(f64, written_by(f, targets))), 4)


PARAMS = {
    "of an array": lambda array: nnx.Param(jnp.array(array)),
    "of NumPy": lambda array: nnx.Param(array.copy()),
    "of a Ref": lambda array: nnx.Param(jnp.array(array), ref=True),
}


def leaves_of(tree):
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Param))


@each_writer
@pytest.mark.parametrize("kind", PARAMS)
def test_a_param_is_written_and_returned(name, kind):
    f, targets = call_of(name)
    params = jax.tree.map(PARAMS[kind], targets)
    results = f(**params)
    in_order = leaves_of([params[key] for key in targets])
    assert all(a is b for a, b in zip(leaves_of(results), in_order, strict=False))
    got = [param[...] for param in leaves_of(params)]
    assert_near(got, list(map(f64, written_by(f, targets))), 4)


@each_writer
def test_a_param_is_written_inside_nnx_jit(name):
    f, targets = call_of(name)
    params = jax.tree.map(PARAMS["of an array"], targets)

    @nnx.jit
    def step(params):
        f(**params)

    step(params)
    assert_near(params, list(map(f64, written_by(f, targets))), 4)


def test_one_param_twice_is_refused():
    f, targets = call_of("npu_apply_adam")
    var, m, _ = params = jax.tree.map(PARAMS["of an array"], targets["out"])
    with pytest.raises(ValueError, match=r"out\[1\] and out\[2\] .* share memory"):
        f(out=(var, m, m))
    assert_unwritten(params, targets)


def test_if_flax_refuses_to_write_a_param_nothing_else_is_written():
    f, targets = call_of("npu_apply_adam")
    var, m, v = copy.deepcopy(targets["out"])
    out = nnx.Param(jnp.array(var)), jax.new_ref(jnp.array(m)), jax.new_ref(jnp.array(v))

    def loss(x):
        f(out=out)
        return x

    with pytest.raises(TraceContextError):
        jax.grad(loss)(1.0)
    assert_unwritten(out, targets)
