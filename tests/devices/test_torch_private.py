"""Each private name of torch that the product uses still does what the product relies on."""

import ast
import subprocess
import sys
from collections import Counter, OrderedDict

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from runner.devices import torch_private
from tests.support import ROOT

aten = torch.ops.aten


def test_a_nest_of_tensors_is_taken_apart_and_put_together():
    nest = {"tokens": [1, 2], "pair": (3, {"mask": 4})}
    leaves, structure = torch_private.tree_flatten(nest)
    assert leaves == torch_private.tree_leaves(nest) == [1, 2, 3, 4]
    assert torch_private.tree_unflatten(leaves, structure) == nest
    assert torch_private.tree_map(str, nest) == {"tokens": ["1", "2"], "pair": ("3", {"mask": "4"})}


def test_the_base_classes_cover_every_batch_norm_and_convolution():
    for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm):
        assert issubclass(kind, torch_private.BatchNormBase)
    for kind in (nn.Conv1d, nn.Conv3d, nn.ConvTranspose2d):
        assert issubclass(kind, torch_private.ConvolutionBase)
    assert not issubclass(nn.InstanceNorm2d, torch_private.BatchNormBase | torch_private.ConvolutionBase)


def test_a_dispatch_mode_sees_the_operators_of_the_backward_pass():
    seen = []

    class Listener(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    loss = torch.ones(2, requires_grad=True).sin().sum()
    with Listener():
        loss.backward()
    assert aten.cos.default in seen


def test_a_version_counts_writes_through_views():
    tensor = torch.zeros(4)
    before = torch_private.tensor_version(tensor)
    tensor.add(1)
    tensor[:2].add_(1)
    assert torch_private.tensor_version(tensor) == before + 1


def test_the_values_of_an_uncoalesced_gradient_can_be_read():
    embedding = nn.Embedding(5, 2, sparse=True)
    embedding(torch.tensor([3, 3])).sum().backward()
    assert torch_private.sparse_values(embedding.weight.grad).tolist() == [[1, 1], [1, 1]]


def test_views_share_a_storage_id_and_copies_do_not():
    tensor = torch.zeros(4)
    view, copy = tensor[2:], tensor.clone()
    ids = [torch_private.storage_id(each.untyped_storage()) for each in (tensor, view, copy)]
    assert ids[0] == ids[1] != ids[2]


def test_the_use_count_is_the_number_of_tensors_on_a_storage():
    tensors = [torch.zeros(4)]
    tensors.append(tensors[0].detach())
    storage = tensors[0].untyped_storage()
    for expected in (2, 1, 0):
        del tensors[expected:]
        assert torch_private.storage_use_count(storage) == expected


def test_writing_to_the_tables_changes_the_module():
    layer, stand_in = nn.BatchNorm1d(2), torch.ones(2)
    torch_private.parameter_table(layer)["bias"] = stand_in
    torch_private.buffer_table(layer)["running_mean"] = stand_in
    assert layer.bias is layer.running_mean is stand_in


def test_layer_versions_reach_load_state_dict():
    layer = nn.BatchNorm1d(2)
    state = OrderedDict(layer.state_dict().items())
    del state["num_batches_tracked"]
    # Without a version, BatchNorm takes the state for one that was saved before it had this buffer.
    torch_private.copy_layer_versions(state, {})
    assert layer.load_state_dict(state, strict=False).missing_keys == []
    torch_private.copy_layer_versions(state, {}, layer.state_dict())
    assert layer.load_state_dict(state, strict=False).missing_keys == ["num_batches_tracked"]


def test_an_optimizer_that_is_no_longer_fused_gets_unscaled_gradients():
    weight = nn.Parameter(torch.zeros(1))
    optimizer, scaler = torch.optim.SGD([weight], lr=1, fused=True), torch.amp.GradScaler("cpu", 8)
    optimizer.param_groups[0]["fused"] = None
    torch_private.stop_scaling_in_step(optimizer)
    scaler.scale(3 * weight.sum()).backward()
    handed_over = []
    optimizer.register_step_pre_hook(lambda *_: handed_over.append(weight.grad.item()))
    scaler.step(optimizer)
    assert (handed_over, weight.item()) == ([3], -3)


@pytest.mark.parametrize("name", torch_private.PRIVATE_OPERATORS)
def test_a_private_operator_exists_and_takes_its_tensors_in_the_expected_order(name):
    arguments = [argument.name for argument in torch_private.private_operator(name).default._schema.arguments]
    if "attention" in name:
        first = 1 if name.endswith("backward") else 0
        assert arguments[first : first + 3] == ["query", "key", "value"]
    else:
        expected = {
            "adaptive_average_pool_backward": ["grad_output", "self"],
            "batch_norm": ["input", "weight", "bias"],
            "mps_lstm": ["input", "hx", "params"],
        }
        assert arguments[:3] == expected[name]


def test_written_arguments_are_those_changed_in_place():
    assert torch_private.written_arguments(aten.add.Tensor) == []
    assert torch_private.written_arguments(aten.view.default) == []
    assert torch_private.written_arguments(aten.add_.Tensor) == [0]
    assert torch_private.written_arguments(aten.rrelu_with_noise.default) == [1]


def test_a_flop_formula_can_read_tensors():
    formula = torch_private.flop_formula_on_tensors(lambda tensor, **_: int(tensor.sum()))
    with FlopCounterMode(display=False, custom_mapping={aten.sin: formula}) as counter:
        torch.tensor([3.0, 4.0]).sin()
    assert counter.get_total_flops() == 7


def test_function_modes_are_activated_again_and_only_once():
    calls = []

    class Listener(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **(kwargs or {}))

    with Listener():
        modes = torch_private.active_function_modes()
    with torch_private.function_modes(modes), torch_private.function_modes(modes):
        torch.zeros(1)
    torch.ones(1)
    assert calls == [torch.zeros]


@pytest.mark.slow
def test_the_compiler_is_imported_only_on_request():
    script = (
        "import sys, torch; before = set(sys.modules); from runner.devices import torch_private;"
        "slow = {'torch._dynamo', 'torch._inductor', 'torch.fx.experimental.proxy_tensor', 'sympy'};"
        "print(sorted(slow & (set(sys.modules) - before)));"
        "torch_private.import_compiler(); print('torch._dynamo' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["[]", "True"], done.stderr


def test_a_compiled_checkpoint_may_change_python_objects_and_does_so_once():
    calls = []

    def block(tensor):
        calls.append(1)
        return tensor.sin()

    compiled = torch.compile(
        lambda tensor: checkpoint(block, tensor, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    with torch_private.compiling_blocks(1):
        loss = compiled(torch.ones((), requires_grad=True))
    loss.backward()
    assert calls == [1]


def test_a_failure_of_the_compiler_is_told_from_one_of_the_model():
    def broken_backend(graph, inputs):
        raise RuntimeError("no C++ compiler")

    with pytest.raises(RuntimeError, match="no C") as caught:
        torch.compile(lambda tensor: tensor + 1, backend=broken_backend)(torch.ones(1))
    assert torch_private.is_compiler_error(caught.value)
    assert not torch_private.is_compiler_error(RuntimeError("shapes differ"))


@pytest.mark.parametrize(("hits", "misses", "expected"), [(0, 0, False), (2, 0, True), (2, 1, False)])
def test_a_cache_hit_means_that_nothing_was_compiled_anew(monkeypatch, hits, misses, expected):
    from torch._dynamo.utils import counters

    monkeypatch.setitem(counters, "inductor", Counter(fxgraph_cache_hit=hits, fxgraph_cache_miss=misses))
    assert torch_private.compile_cache_hit() is expected


def test_forgetting_makes_the_next_trial_trace_again_and_count_its_own_hits():
    from torch._dynamo.utils import counters

    traced = []
    compiled = torch.compile(lambda tensor: tensor + 1, backend=lambda graph, _: traced.append(1) or graph)
    for forgets in (False, True, False):
        compiled(torch.ones(1))
        if forgets:
            counters["inductor"]["fxgraph_cache_hit"] += 1
            torch_private.forget_compiled()
    assert (len(traced), torch_private.compile_cache_hit()) == (2, False)


@pytest.mark.cuda
def test_cublas_gives_its_workspaces_back():
    matrix = torch.ones(64, 64, device="cuda")
    torch_private.free_cublas_workspaces()
    before = torch.cuda.memory_allocated()
    torch.mm(matrix, matrix)
    assert torch.cuda.memory_allocated() > before
    torch_private.free_cublas_workspaces()
    assert torch.cuda.memory_allocated() == before


def test_inductor_still_keeps_the_counters_that_are_read():
    # A real compilation would take half a minute, so this reads the source instead.
    source = (ROOT / torch.__file__).with_name("_inductor").joinpath("codecache.py").read_text("utf-8")
    for outcome in ("hit", "miss"):
        assert f'counters["inductor"]["fxgraph_cache_{outcome}"] += 1' in source


def test_tracing_applies_decompositions_and_keeps_captured_tensors():
    offset, inputs = torch.tensor([1.0, 2.0]), torch.tensor([0.5, -0.5])

    def function(tensor):
        return nn.functional.silu(tensor).relu() + offset

    rules = torch_private.core_decompositions([aten.relu])
    graph = torch_private.trace_with_fake_tensors(function, rules, inputs)
    assert not {aten.silu.default, aten.relu.default} & {node.target for node in graph.graph.nodes}
    torch.testing.assert_close(graph(inputs), function(inputs))


# These belong to the standard library, Hydra and ExecuTorch, whose version is pinned.
NOT_TORCHS = {
    *("_asdict", "_exit", "_fields", "_replace", "_target_"),
    *("_get_training_metadata", "_load_for_executorch_for_training_from_buffer"),
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NOT_TORCHS


def foreign_private_names(tree, inherited=frozenset()):
    """The lines and private names that a module imports from torch, or reads from an object not its own.

    The type of an object is unknown here, so an attribute counts as foreign unless the module defines it.
    `self` may also have the `inherited` names.
    """
    own = set(defined_names(tree))
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)
            names = [part for path in paths if path.startswith("torch") for part in path.split(".")]
        elif isinstance(node, ast.Attribute) and node.attr not in own:
            is_inherited = node.attr in inherited and ast.unparse(node.value) in ("self", "super()")
            names = [] if is_inherited else [node.attr]
        elif isinstance(node, ast.Constant) and str(node.value).startswith("torch._"):
            names = node.value.split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            names = {str(getattr(node.args[1], "value", ""))} - own
        yield from ((node.lineno, name) for name in names if is_private(name))


def defined_names(tree):
    """The functions, classes, variables and attributes of `self` that a module defines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield ast.unparse(node).removeprefix("self.")


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from torch.utils._pytree import tree_map", ["_pytree"]),
        ("from torch.nn.modules.batchnorm import _BatchNorm", ["_BatchNorm"]),
        ("import torch._dynamo", ["_dynamo"]),
        ("import_module('torch._dynamo')", ["_dynamo"]),
        ("state._metadata = tensor._version", ["_metadata", "_version"]),
        ("getattr(state, '_metadata', None)", ["_metadata"]),
        ("self._parameters.clear()", ["_parameters"]),
        ("self._from_base(module._from_base)", ["_from_base"]),
        ("self._mine = other._mine + len(torch.__version__)", []),
    ],
)
def test_the_scan_finds_each_way_to_reach_a_private_name(source, found):
    assert [name for _, name in foreign_private_names(ast.parse(source), {"_from_base"})] == found


def test_no_other_module_uses_torchs_private_names():
    files = (ROOT / "runner").rglob("*.py")
    sources = {file.relative_to(ROOT).as_posix(): file.read_text("utf-8") for file in files}
    del sources["runner/devices/torch_private.py"]
    trees = {file: ast.parse(source) for file, source in sources.items()}
    inherited = {name for tree in trees.values() for name in defined_names(tree)}
    # import-linter keeps torch out of the other packages.
    packages = ("backends", "data/loaders", "devices", "models", "optim", "tasks", "tools", "trial")
    found = [
        f"{file}:{line}: {name}"
        for file, tree in sorted(trees.items())
        if file.removeprefix("runner/").startswith(packages) or "import torch" in sources[file]
        for line, name in foreign_private_names(tree, inherited)
    ]
    assert not found, "Move these into runner/devices/torch_private.py:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.weight.register_hook,
        lambda layer: layer.weight.register_post_accumulate_grad_hook,
        lambda layer: layer.register_backward_hook,
    ],
)
def test_hooks_on_gradients_are_found(register):
    model = nn.Sequential(layer := nn.Linear(2, 2))
    with register(layer)(print):
        assert torch_private.has_gradient_hooks(model)
    assert not torch_private.has_gradient_hooks(model)
