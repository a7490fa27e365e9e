"""The rules of docs/architecture.md that a test can hold."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import torch
from reference import ops

import torch_gemm
from torch_gemm.formats import FORMATS
from torch_gemm.ops.registry import OPS

PACKAGE = Path(torch_gemm.__file__).parent


def test_every_schema_is_in_the_registry():
    defined = {name for name in torch._C._dispatch_get_all_op_names() if "fastgemm::" in name}
    assert defined == {op.name() for op in OPS}


def test_an_op_with_a_derivative_has_every_other_rule():
    recorded = [op for op in OPS.values() if op.recorded]
    assert recorded and all(op.fake and op.vmap and op.flops for op in recorded)


def test_both_tables_have_the_same_formats():
    assert {format.kernel_name for format in FORMATS.values()} == set(ops._formats())


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import | ast.Attribute):
            yield ast.unparse(node).removeprefix("import ")


def test_pytorchs_private_names_are_in_their_own_files():
    for path in PACKAGE.rglob("*.py"):
        found = [
            n for n in private_names(path) if re.match(r"(torch|F|nn|Tensor)\b[\w.]*\._[^_]", n)
        ]
        assert not found or path.name == "torch_private.py", f"{path}: {found}"


def test_a_missing_name_of_an_optional_feature_leaves_inference_working():
    script = """if True:
        import torch, torch.nn.functional as F
        del torch._transformer_encoder_layer_fwd, torch._C._functorch._unwrap_batched
        del torch._functorch.utils.enable_single_level_autograd_function
        del torch._C._functorch.is_legacy_batchedtensor
        import torch_gemm
        assert torch_gemm.convert(torch.nn.Linear(64, 64))(torch.ones(64)).shape == (64,)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
