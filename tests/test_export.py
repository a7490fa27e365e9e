"""torch.export and AOTInductor on converted models."""

import pytest
import torch
from model_helpers import FORMATS
from torch import nn

import torch_gemm


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(512, 256), nn.Linear(256, 512, bias=False)
        self.head.weight = self.embed.weight
        self.hidden = nn.Linear(256, 256)

    def forward(self, tokens):
        return self.head(self.hidden(self.embed(tokens)))


def exported(model, example, **options):
    shapes = ({0: torch.export.Dim("batch")},)
    return torch.export.export(model, (example,), dynamic_shapes=shapes, **options)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("weight_dtype", FORMATS)
def test_a_saved_program_runs_our_ops_at_any_batch_size(weight_dtype, strict, tmp_path):
    model = torch_gemm.convert(Tied(), weight_dtype=weight_dtype)
    program = exported(model, torch.randint(512, (5,)), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")

    assert sum("fastgemm.linear" in str(node.target) for node in loaded.graph.nodes) == 2
    tokens = torch.randint(512, (9,))
    for form in (loaded, program.run_decompositions()):
        torch.testing.assert_close(form.module()(tokens), model(tokens), rtol=0, atol=0)


def test_aot_inductor_runs_every_format(tmp_path):
    layers = (nn.Linear(256, 256) for _ in FORMATS)
    model = nn.Sequential(
        *(
            torch_gemm.FastLinear.from_linear(layer, weight_dtype=weight_dtype)
            for layer, weight_dtype in zip(layers, FORMATS, strict=True)
        )
    )
    package = torch._inductor.aoti_compile_and_package(
        exported(model, torch.randn(5, 256)), package_path=str(tmp_path / "model.pt2")
    )
    x = torch.randn(9, 256)
    torch.testing.assert_close(
        torch._inductor.aoti_load_package(package)(x), model(x), rtol=0, atol=0
    )
